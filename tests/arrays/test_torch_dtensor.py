"""DTensors on real process groups. Five rows or heads divide unevenly among two ranks and among three."""

import multiprocessing
from functools import partial

import dtensor_ranks
import pytest
import ranks
import torch
from any_operator import OPERATORS


def sharded(count, letters, operators=OPERATORS, **options):
    scenario = partial(dtensor_ranks.matches_one_process, letters=letters, **options)
    return {
        f"{name} on {count} ranks by {letters}, {options}": (count, partial(scenario, operator=name))
        for name in operators
    }


PACKED = {"shape": (1, 6, 5, 4), "offsets": [0, 0, 2, 5], "masked": True}
ON_THREE = {
    **sharded(2, "B", masked=True),
    **sharded(3, "B", state="bare", masked=True, plain=["mask"]),
    **sharded(3, "B", state="shared", shape=(2, 6, 5, 4)),  # the last rank has no row
    **sharded(2, "H", state="bare", masked=True),
    **sharded(3, "H", **PACKED, plain=["offsets"]),
    **sharded(2, "H", **PACKED),
    **sharded(3, "H", shape=(2, 6, 2, 1)),  # and here no head
    **sharded(2, "T", masked=True),
    **sharded(3, "N", ["mix"]),
    **sharded(2, "B", ["mix"], wrap=dtensor_ranks.checkpointed),
    **sharded(2, "B", ["mix"], wrap=dtensor_ranks.compiled),
    "other placements": (2, dtensor_ranks.other_placements_are_brought_into_line),
    "states and a list": (3, dtensor_ranks.states_and_a_list_of_offsets),
    "refusals": (3, dtensor_ranks.refusals),
}
TILES = {"dtype": "bfloat16", "shape": (3, 100, 3, 64)}
ON_THREE |= {
    name: (count, partial(dtensor_ranks.on_a_fake_gpu, scenario=scenario))
    for name, (count, scenario) in (sharded(2, "B", ["mix"], **TILES) | sharded(2, "H", ["wkv7"], **TILES)).items()
}
SHARING_A_GPU = sharded(2, "B", device="cuda", **TILES) | sharded(2, "H", device="cuda", **TILES)


@pytest.mark.parametrize(
    ("count", "scenarios"),
    [
        pytest.param(3, ON_THREE, id="two and three ranks"),
        pytest.param(4, sharded(4, "BH", state="bare") | sharded(4, "BB", ["mix"]), id="a mesh with two axes"),
        pytest.param(2, SHARING_A_GPU, id="two ranks sharing a GPU", marks=pytest.mark.gpu),
    ],
)
def test_scenarios(tmp_path, monkeypatch, count, scenarios):
    # Importing takes a rank longer than its scenarios do, so all fork from one process that has done it.
    multiprocessing.set_forkserver_preload(["pytest", "torch._dynamo", "torch.distributed.fsdp"])
    forked = partial(torch.multiprocessing.start_processes, start_method="forkserver")
    monkeypatch.setattr(torch.multiprocessing, "spawn", forked)
    failures = ranks.launch(tmp_path, "gloo", count, scenarios)
    assert not any(failures.values()), "\n".join(f"{name}, {text}" for name in failures for text in failures[name])
