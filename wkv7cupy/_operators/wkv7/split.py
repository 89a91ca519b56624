"""When to cut sequences into parts, and how long to make those. A block takes one head through one part.

Few heads leave most of a GPU idle. Segments fill it by running side by side, at the price of a first pass that
summarises them and a chain that joins the summaries. The last segment needs no summary, so the others may each be
summarised as a few stretches, to fill the GPU in that pass too.

More heads than fit at once run in waves, and the last wave may be nearly empty. A relay's legs run one after another
and cost little, but they make the waves shorter, and so that last one too.
"""

from __future__ import annotations

from typing import NamedTuple

from ..._core.plan import ceil_div
from ..._cuda.device import Device
from ..._cuda.program import Program
from .problem import Problem

CHECKPOINT_TOKENS = 64

_SHORTEST_SEGMENT = 256
_STATE_TOKENS = 32  # reading and writing a sequence's state costs about as much as this many tokens
_CHAIN_TOKENS = 32  # and so does one link of the chain, where nothing runs beside it
_LEG_TOKENS = 96  # and starting and ending a leg as much as this many
_IDLE_TOKENS = 20  # and a block that finds nothing to do as much as this many
_HALVING_TOKENS = 512  # and launching a summary and a chain as much as this many
_MOST_LEGS = 16
_MOST_STRETCHES = 4


class Split(NamedTuple):
    longest_unsplit: int
    segment_length: int
    jobs: int  # sequences and their parts; in a packed batch, as many as there can be
    split_jobs: int  # the segments among them; a relay has none
    stretches: int = 1  # of each segment


def _whole_windows(tokens: int) -> int:
    return ceil_div(tokens, CHECKPOINT_TOKENS) * CHECKPOINT_TOKENS


def unsplit(problem: Problem) -> Split:
    # The tokens past a packed batch's last offset are one more job.
    return Split(problem.length, CHECKPOINT_TOKENS, problem.sequences + problem.packed, 0)


def choose_split(problem: Problem, device: Device, program: Program, summary: Program | None, stepped: bool) -> Split:
    """`program` is the pass that the segments are to keep busy, after `summary` unless it is itself one.

    If `stepped`, it is spared the short sequences.
    """
    blocks_a_job = problem.heads * program.slices
    if not blocks_a_job * problem.sequences * problem.length:
        return unsplit(problem)
    parallel_jobs = max(device.multiprocessors * program.resident_blocks // blocks_a_job, 1)
    if problem.packed:
        even_share = ceil_div(problem.length + _STATE_TOKENS * problem.sequences * (not stepped), parallel_jobs)
    else:
        even_share = ceil_div(problem.length, max(parallel_jobs // problem.sequences, 1))
    # Shorter segments than this would lose more in the chain than they gain.
    shortest = max(int((problem.length * _CHAIN_TOKENS / 2) ** 0.5), _SHORTEST_SEGMENT)
    segment = _whole_windows(max(even_share, shortest))
    # Segments pay once they more than make up for the second pass, in which blocks also share their multiprocessors.
    longest = segment * (2 + program.resident_blocks // 2) if summary else segment
    if summary and program.resident_blocks == 1:
        cheap = _is_cheap(summary, program)
        if cheap and not problem.packed:  # halves save half a pass, and cost a summary of a quarter in two stretches
            longest = min(longest, segment * 3 // 2 + _HALVING_TOKENS)
        if problem.packed and not cheap:  # sequences of barely three segments might fill the GPU with summaries
            longest = segment * 5 // 2
    # Stepped sequences leave idle blocks, which pass beside a whole sequence but must wait for its segments.
    longest += stepped * _IDLE_TOKENS * problem.sequences // parallel_jobs
    if problem.length <= longest:
        return unsplit(problem)
    stretches = _choose_stretches(problem, device, summary, segment) if summary else 1
    if not problem.packed:
        jobs = problem.sequences * ceil_div(problem.length, segment)
        return Split(longest, segment, jobs, jobs, stretches)
    # Each sequence is its whole segments and at most one more job, which is a segment only if the sequence is long.
    whole_segments, sequences = problem.length // segment, unsplit(problem).jobs
    long_sequences = min(sequences, problem.length // longest)
    return Split(longest, segment, whole_segments + sequences, whole_segments + long_sequences, stretches)


def _is_cheap(summary: Program, program: Program) -> bool:
    """In the forward pass of the scan or of a wide head it is not, since it takes twice the blocks."""
    return summary.slices == program.slices or bool(dict(summary.defines)["ADJOINT"])


def _choose_stretches(problem: Problem, device: Device, summary: Program, segment: int) -> int:
    summarized = (problem.length - 1) // segment  # in each row of the batch; at most, if that is packed
    blocks = problem.batch * summarized * problem.heads * summary.slices
    wave = device.multiprocessors * summary.resident_blocks

    def duration(stretches: int) -> int:
        each = segment // stretches + _LEG_TOKENS + _STATE_TOKENS
        return ceil_div(blocks * stretches, wave) * each + summarized * stretches * (_CHAIN_TOKENS + _STATE_TOKENS)

    return min(range(1, _MOST_STRETCHES + 1), key=duration)


def choose_relay(problem: Problem, device: Device, program: Program) -> Split:
    blocks = problem.sequences * problem.heads * program.slices
    wave = device.multiprocessors * program.resident_blocks
    if problem.packed or blocks <= wave or problem.length <= CHECKPOINT_TOKENS:
        return unsplit(problem)

    def duration(leg: int) -> int:
        return ceil_div(blocks * ceil_div(problem.length, leg), wave) * (leg + _LEG_TOKENS)

    leg = min((_whole_windows(ceil_div(problem.length, legs)) for legs in range(1, _MOST_LEGS + 1)), key=duration)
    if leg >= problem.length:
        return unsplit(problem)
    return Split(leg, leg, problem.sequences * ceil_div(problem.length, leg), 0)
