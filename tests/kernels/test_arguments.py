"""A kernel gets the values that Python meant, or there is an error."""

import importlib.metadata
import shutil

import numpy as np
import nvrtc
import pytest
from host import build
from host.emulator import Emulator

from wkv7cupy import _operators
from wkv7cupy._cuda import program as _program
from wkv7cupy._cuda.arguments import Launch, Place
from wkv7cupy._cuda.device import Device
from wkv7cupy._cuda.layout import read_layout

EVERY_KIND = """
enum class Mode : u8 { off, on };

struct Job {
  const float* __restrict__ weight;
  int rows;  /* and padding; */
};

struct Base { bool flag; u64 seed; };

struct Toy : Base {
  double *__restrict__ out, scale;
  Mode mode;
  Job jobs[2], last;
  u16 small[2];
  Vector<float, 4> const* pool;
  i64 pool_stride;
  u32 count;
  float eps;
  bool reverse;
};
"""
# Each number's name in C++ and its value.
NUMBERS = {
    "flag": ("flag", True),
    "seed": ("seed", 2**63 + 2**40),
    "scale": ("scale", 0.1),
    "mode": ("mode", 1),
    "jobs0_rows": ("jobs[0].rows", -3),
    "jobs1_rows": ("jobs[1].rows", 4),
    "last_rows": ("last.rows", 5),
    "small0": ("small[0]", 6),
    "small1": ("small[1]", 65535),
    "count": ("count", 2**31),
    "eps": ("eps", 0.25),
    "reverse": ("reverse", False),
}
CONSTANTS = {name: value for name, (_, value) in NUMBERS.items()}
MEMBERS = [*(member for member, _ in NUMBERS.values()), "jobs[1].weight[0]", "jobs[0].weight == nullptr", "pool_stride"]


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """Makes a kernel in a folder of its own."""
    shutil.copytree(_program.KERNELS / "common", tmp_path / "common")
    monkeypatch.setattr(_program, "KERNELS", tmp_path)

    def make(name, structs, body=""):
        kernel = f"KERNEL(1, 1) common_{name}(const Toy call) {{ {body} }}"
        (tmp_path / f"common/{name}.cu").write_text(f'#include "common/elements.cuh"\n{structs}\n{kernel}\n')
        return _program.program(f"common_{name}", 1)

    return make


@pytest.fixture
def echo(toy):
    return toy("echo", EVERY_KIND, "".join(f"call.out[{i}] = double(call.{x});" for i, x in enumerate(MEMBERS)))


@pytest.fixture(params=["host", nvrtc.CURRENT, nvrtc.KEPLER])
def compile_it(request):
    if request.param == "host":
        return lambda program: build.library(program, 90)
    try:
        nvrtc.load(request.param)
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"needs {request.param}")
    return lambda program: nvrtc.compile_program(request.param, program, "compute_80")


def test_every_kind_of_field_arrives_whether_or_not_the_launch_is_bound(echo):
    machine = Emulator(Device(90, 1))
    out, weights = machine.memory.empty("out", (len(MEMBERS),), float), machine.memory.copy("w", np.float32([7, 8]))
    addresses = {"out": out.ctypes.data, "weights": weights.ctypes.data}
    launch = Launch(echo, 1, CONSTANTS, (Place("jobs1_weight", "weights", 4), Place("jobs0_weight", "absent", 4)))
    machine.enqueue([launch], addresses, 0, 0)
    assert out.tolist() == [*CONSTANTS.values(), 8, True, 0]
    assert launch.bind({}, addresses).parameters(addresses) == launch.parameters(addresses)


def without(name):
    return {key: value for key, value in CONSTANTS.items() if key != name}


@pytest.mark.parametrize(
    ("constants", "places", "arrays", "message"),
    [
        (CONSTANTS | {"revers": True}, (), (), "common_echo has no number named revers"),
        (CONSTANTS | {"out": 1}, (), (), "has no number named out"),
        (CONSTANTS, (Place("jobs2_weight", "w"),), (), "has no pointer named jobs2_weight"),
        (CONSTANTS, (Place("seed", "w"),), (), "has no pointer named seed"),
        (without("reverse"), (), (), "was given no reverse"),
        (without("jobs1_rows"), (), (), "was given no jobs1_rows"),
        (CONSTANTS, (), ("pool",), "was given no pool_stride"),
        (CONSTANTS, (Place("pool", "w"),), ("w",), "was given no pool_stride"),
        (CONSTANTS | {"last_rows": 2**31}, (), (), "cannot hold 2147483648 in last_rows"),
        (CONSTANTS | {"count": -1}, (), (), "cannot hold -1 in count"),
        (CONSTANTS | {"count": 1.5}, (), (), "cannot hold 1.5 in count"),
        (CONSTANTS | {"flag": 2}, (), (), "cannot hold 2 in flag"),
    ],
)
def test_a_name_or_value_that_does_not_fit_is_refused(echo, constants, places, arrays, message):
    launch = Launch(echo, 1, constants, places)
    with pytest.raises(TypeError, match=message):
        launch.parameters(dict.fromkeys(arrays, 4096))
    with pytest.raises(TypeError, match=message):
        launch.bind({}, arrays)


def test_an_array_cannot_stand_for_a_number(echo):
    with pytest.raises(TypeError, match="takes a number, not an array, for seed"):
        Launch(echo, 1, without("seed")).bind({}, ["seed"])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("long long n;", "Cannot read `long long n;` in Toy"),
        ("unsigned char* p;", "Cannot read"),
        ("int n = 1;", "Cannot read"),
        ("int n : 3;", "Cannot read"),
        ("int n[MOST];", "Cannot read"),
        ("int n[2][2];", "Cannot read"),
        ("alignas(16) int n;", "Cannot read"),
        ("int& n;", "Cannot read"),
        ("\n#if WIDE\nint n;\n#endif\nint m;", "Cannot read"),
        ("Element x;", "cannot hold a Element"),
        ("Untyped x;", "cannot hold a Untyped"),
        ("int n; DEVICE int twice() const { return 2 * n; }", "has only fields"),
        ("float *v[2], *v0;", "more than one field named v0"),
    ],
)
def test_a_declaration_that_python_might_misread_is_refused(body, message):
    with pytest.raises(TypeError, match=message):
        read_layout(f"enum Untyped {{ one }}; struct Toy {{ {body} }}; void toy(const Toy call);", "toy")


def test_the_compiler_checks_each_offset(toy, echo, compile_it):
    compile_it(echo)
    swapped = toy("swapped", "#pragma pack(4)\nstruct Toy { int n; float* out; int m; };")
    with pytest.raises((RuntimeError, AssertionError), match="Python disagrees about Toy: out"):
        compile_it(swapped)


@pytest.mark.parametrize("folder", _operators.ALL, ids=lambda folder: folder.__name__.rpartition(".")[2])
def test_each_array_of_an_operator_is_named_by_a_kernel(folder):
    """A launch cannot tell, since it also gets the arrays that only the call's other launches take."""
    kernels = {program.name for program in folder.programs(64, "bfloat16", 90)}
    fields = {field.name for kernel in kernels for field in _program.layout_of(kernel).fields}
    summed = {f"d{name}" for name in ("mix", *_operators.time_mix.problem.WEIGHTS)}  # which `add_up` places
    arrays = {x.name for operator in folder.OPERATORS for x in (*operator.inputs, *operator.results)}
    assert arrays - summed - {"saved"} <= fields
