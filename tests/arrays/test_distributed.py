"""Data and sequence parallelism on real process groups. A scenario is a number of ranks and what each runs."""

from functools import partial

import pytest
import ranks
import torch
from torch_cases import leaves, make_inputs, to_numpy

from wkv7cupy import distributed


def pieces(*lengths, **options):
    return len(lengths), partial(ranks.pieces_match_one_call, lengths=lengths, **options)


def on_kernels(*lengths, **options):
    count, scenario = pieces(*lengths, dtype=torch.bfloat16, size=64, **options)
    return count, partial(ranks.on_the_fake_gpu, scenario=scenario)


def training(count, parallel, lengths=None, **options):
    return count, partial(ranks.trains_as_one_process, parallel=parallel, lengths=lengths, **options)


def disagreement(message, **odd):
    return 3, partial(ranks.every_rank_is_told, message=message, **odd)


def bad_documents(message, offsets=(0, 1, 6), **odd):
    """Three pieces of two tokens, with no WKV7CUPY_CHECK."""
    return disagreement(message, check="", usual={"cu_seqlens": offsets}, **odd)


def one_bad_rank(own_message, **odd):
    return bad_documents("rank 1 passed", own_message=own_message, **odd)


ON_THE_CPU = {
    "two unequal pieces": pieces(7, 2),
    "three unequal pieces": pieces(3, 8, 1),
    "an empty first piece": pieces(0, 5),
    "an empty middle piece": pieces(4, 0, 5),
    "an empty last piece": pieces(4, 5, 0),
    "only empty pieces": pieces(0, 0),
    "masked, with a shared state": pieces(3, 6, 2, masked=True, state="shared", decay="logit"),
    "no state, in float32": pieces(5, 2, 4, state=None, dtype=torch.float32),
    "bfloat16": pieces(9, 6, dtype=torch.bfloat16, size=16),
    "under activation checkpointing": pieces(2, 3, 4, wrap=ranks.checkpointed),
    "under torch.compile": pieces(2, 3, wrap=ranks.compiled),
    "under autocast and no_grad": (3, ranks.autocast_and_no_grad),
    "one exchange each way, of a fixed size": (3, ranks.one_exchange_each_way_of_a_fixed_size),
    "a second derivative is refused": (2, ranks.a_second_derivative_is_refused),
    "no final state": pieces(3, 4, return_state=False),
    "documents on two ranks": pieces(7, 4, offsets=[0, 2, 9, 11]),
    "a document through three ranks": pieces(5, 3, 6, offsets=[0, 2, 12, 14]),
    "a document through an empty piece": pieces(4, 0, 5, offsets=[0, 1, 7, 9], masked=True),
    "documents that end with the pieces": pieces(3, 4, 2, offsets=[0, 3, 7, 9]),
    "empty documents, on the boundaries too": pieces(3, 4, 2, offsets=[0, 0, 3, 3, 5, 5, 9, 9]),
    "a piece past the last offset": pieces(3, 4, 2, offsets=[0, 2, 5], state="shared"),
    "no documents": pieces(2, 1, offsets=[0]),
    "documents with a shared state, masked": pieces(5, 3, 6, offsets=[0, 6, 7, 14], state="shared", masked=True),
    "documents with no states": pieces(5, 3, 6, offsets=[0, 9, 14], state=None, return_state=False),
    "documents in bfloat16": pieces(9, 6, offsets=torch.tensor([0, 4, 15]).int(), dtype=torch.bfloat16, size=16),
    "documents under activation checkpointing": pieces(2, 3, 4, offsets=[0, 1, 6, 9], wrap=ranks.checkpointed),
    "documents under torch.compile": pieces(2, 3, offsets=[0, 1, 5], wrap=ranks.compiled),
    "random documents on two ranks": (2, partial(ranks.random_documents_match_one_call, count=30)),
    "random documents on three ranks": (3, partial(ranks.random_documents_match_one_call, count=60)),
    "documents on the kernels": on_kernels(90, 40, 75, offsets=[0, 0, 17, 150, 150, 200], masked=True),
    "a rank with no document, on the kernels": on_kernels(30, 0, 9, offsets=[0, 9, 30], state="shared"),
    "a NaN stays in its document": (3, ranks.a_nan_stays_in_its_document),
    "documents send no more for more tokens": (3, ranks.documents_send_no_more_for_more_tokens),
    "documents have no second derivative": (2, partial(ranks.a_second_derivative_is_refused, cu_seqlens=[0, 4])),
    "offsets past the end": bad_documents("ends at 7, but must not pass the 6 tokens", [0, 1, 7]),
    "offsets that fall": bad_documents("falls from 4 to 3", [0, 4, 3]),
    "offsets that do not start at 0": bad_documents("starts at 1", [1, 6]),
    "one rank's other offsets": bad_documents("agree on cu_seqlens, but rank 1 has", cu_seqlens=[0, 2, 6]),
    "one rank's offsets past the end": bad_documents("agree on cu_seqlens", cu_seqlens=[0, 1, 6, 9]),
    "one rank's other return_state": bad_documents("agree on return_state", return_state=False),
    "one rank's offsets of floats": one_bad_rank("must hold integers", own_error=TypeError, cu_seqlens=[0.0, 6.0]),
    "one rank's batch of documents": one_bad_rank("B must be 1", shape=(2, 2, 1, 4)),
    "one rank's additive mask": one_bad_rank("additive", mask=torch.tensor([[0, -torch.inf]])),
    "a document's number on each rank": disagreement(
        "mask holds both 1 and 2", usual={"mask": torch.ones(1, 2)}, mask=torch.full((1, 2), 2)
    ),
    "one rank's smaller values": one_bad_rank("only wkv7cupy.wkv7", prepare=ranks.with_smaller_values),
    "DDP over documents": training(3, ranks.with_ddp, (5, 2, 2), cu_seqlens=[0, 2, 6], return_state=False),
    "DDP on two ranks": training(2, ranks.with_ddp),
    "DDP on three ranks": training(3, ranks.with_ddp),
    "DDP over pieces": training(3, ranks.with_ddp, (5, 0, 2)),
    "FSDP on two ranks": training(2, ranks.with_fsdp),
    "FSDP over pieces": training(2, ranks.with_fsdp, (2, 5)),
    "checked: B": disagreement("agree on B, but rank 0 has 1, rank 1 has 2, rank 2 has 1", shape=(2, 2, 1, 4)),
    "checked: H": disagreement("agree on H", shape=(1, 2, 3, 4)),
    "checked: N": disagreement("agree on N", shape=(1, 2, 1, 5)),
    "checked: dtype": disagreement("agree on dtype.*rank 1 has float16", dtype=torch.float16),
    "checked: decay": disagreement("agree on decay.*rank 1 has logit", decay="logit"),
    "checked: state": disagreement("agree on whether state is given", count=6),
    "checked: packing": disagreement("agree on whether cu_seqlens is given", cu_seqlens=[0, 6]),
    "checked: gradients": disagreement("agree on whether a gradient is needed", prepare=leaves),
    "checked: one rank's bad input": disagreement("rank 1 passed", own_message="decay is 'exp'", decay="exp"),
    "checked: agreement, after all those": (3, ranks.agreeing_ranks_pass_the_check),
}

TILES = {"device": "cuda", "dtype": torch.bfloat16, "size": 64}
SHARING_A_GPU = {
    "unequal pieces, one long enough to be split": pieces(3000, 75, **TILES),
    "an empty piece, masked, with a shared state": pieces(0, 200, masked=True, state="shared", **TILES),
    "float32": pieces(70, 33, device="cuda", dtype=torch.float32, size=64),
    "documents, one long enough to be split": pieces(3000, 2075, offsets=[0, 0, 90, 4900, 5070], masked=True, **TILES),
    "documents with no states": pieces(70, 200, offsets=[0, 9, 150, 270], state=None, return_state=False, **TILES),
    "no document on a rank": pieces(70, 30, offsets=[0, 9, 60], state="shared", **TILES),
}
ONE_RANK = {"one piece": pieces(300, **TILES), "documents": pieces(300, offsets=[0, 70, 300], **TILES)}


@pytest.mark.parametrize(
    ("backend", "count", "scenarios"),
    [
        pytest.param("gloo", 3, ON_THE_CPU, id="gloo ranks on the CPU"),
        pytest.param("gloo", 2, SHARING_A_GPU, id="two gloo ranks sharing a GPU", marks=pytest.mark.gpu),
        pytest.param("nccl", 1, ONE_RANK, id="one NCCL rank", marks=pytest.mark.gpu),
    ],
)
def test_scenarios(tmp_path, backend, count, scenarios):
    failures = ranks.launch(tmp_path, backend, count, scenarios)
    assert not any(failures.values()), "\n".join(f"{name}, {text}" for name in failures for text in failures[name])


def test_only_pytorch_tensors_are_taken():
    with pytest.raises(TypeError, match=r"r is a numpy\.ndarray"):
        distributed.wkv7(*map(to_numpy, make_inputs()), decay="log")
