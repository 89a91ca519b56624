"""Data and sequence parallelism on real process groups. A scenario is a number of ranks and what each runs."""

from functools import partial

import pytest
import ranks
import torch
from torch_cases import leaves, make_inputs, to_numpy

from wkv7cupy import distributed


def pieces(*lengths, **options):
    return len(lengths), partial(ranks.pieces_match_one_call, lengths=lengths, **options)


def training(count, parallel, lengths=None):
    return count, partial(ranks.trains_as_one_process, parallel=parallel, lengths=lengths)


def disagreement(message, **odd):
    return 3, partial(ranks.every_rank_is_told, message=message, **odd)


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
    "checked: gradients": disagreement("agree on whether a gradient is needed", prepare=leaves),
    "checked: one rank's bad input": disagreement("rank 1 passed", own_message="decay is 'exp'", decay="exp"),
    "checked: agreement, after all those": (3, ranks.agreeing_ranks_pass_the_check),
}

TILES = {"device": "cuda", "dtype": torch.bfloat16, "size": 64}
SHARING_A_GPU = {
    "unequal pieces, one long enough to be split": pieces(3000, 75, **TILES),
    "an empty piece, masked, with a shared state": pieces(0, 200, masked=True, state="shared", **TILES),
    "float32": pieces(70, 33, device="cuda", dtype=torch.float32, size=64),
}


@pytest.mark.parametrize(
    ("backend", "count", "scenarios"),
    [
        pytest.param("gloo", 3, ON_THE_CPU, id="gloo ranks on the CPU"),
        pytest.param("gloo", 2, SHARING_A_GPU, id="two gloo ranks sharing a GPU", marks=pytest.mark.gpu),
        pytest.param("nccl", 1, {"one piece": pieces(300, **TILES)}, id="one NCCL rank", marks=pytest.mark.gpu),
    ],
)
def test_scenarios(tmp_path, backend, count, scenarios):
    failures = ranks.launch(tmp_path, backend, count, scenarios)
    assert not any(failures.values()), "\n".join(f"{name}, {text}" for name in failures for text in failures[name])


def test_only_pytorch_tensors_are_taken():
    with pytest.raises(TypeError, match=r"r is a numpy\.ndarray"):
        distributed.wkv7(*map(to_numpy, make_inputs()), decay="log")
