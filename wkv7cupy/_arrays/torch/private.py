"""All of PyTorch's internals that wkv7cupy uses, so that a new release has one file to be checked against."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

if torch.__version__ < "2.5":
    raise RuntimeError(f"wkv7cupy needs PyTorch 2.5 or newer, but this is {torch.__version__}")

from torch import Tensor
from torch._C._functorch import TransformType, is_legacy_batchedtensor, peek_interpreter_stack
from torch._subclasses.functional_tensor import FunctionalTensorMode, PythonFunctionalizeAPI
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

# Aliases, since these are on the path of every call.
count_modes = torch._C._len_torch_dispatch_stack
is_jit_tracing = torch._C._is_tracing
is_transformed = torch._C._are_functorch_transforms_active
is_zero_tensor = Tensor._is_zerotensor
increment_versions = torch._C._increment_version
copy_each: Any = torch._foreach_copy_

modes = _get_current_dispatch_mode_stack
is_legacy_batched = is_legacy_batchedtensor
FUNCTIONALIZE, VMAP = TransformType.Functionalize, TransformType.Vmap


def current_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)  # `torch.cuda.current_stream` spends microseconds on an object


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def innermost_transform() -> TransformType | None:
    top = peek_interpreter_stack()
    return None if top is None else top.key()


def schema_of(op: Any) -> torch.FunctionSchema:
    return op._schema


def expression(number: Any) -> Any:
    """In SymPy, if it is symbolic."""
    return number.node.expr if isinstance(number, torch.SymInt) else number


def on_functionalize(op: Any, rule: Callable[..., Any], library: torch.library.Library) -> None:
    """Have the compiler's tracing call `rule(call_and_assign, arguments)` for `op`, with the arguments by name.

    `call_and_assign(function, targets, *arguments)` calls a functional operator, whose last results are the targets'
    new values. It returns the other results.
    """

    def dispatch(mode: Any, _: Any, types: Any, given: Sequence[Any], keywords: dict[str, Any]) -> Any:
        api = PythonFunctionalizeAPI(mode)

        def call_and_assign(function: Any, targets: Sequence[Tensor], *arguments: Any) -> Any:
            results = function(*api.unwrap_tensors(arguments))
            count = len(results) - len(targets)
            for target, value in zip(targets, results[count:]):
                api.replace(target, value)
                api.commit_update(target)
                api.sync(target)
            return api.wrap_tensors(results[:count])

        defaults = {each.name: each.default_value for each in op._schema.arguments}
        return rule(call_and_assign, defaults | dict(zip(defaults, given)) | keywords)

    torch.library.register_torch_dispatch(op, FunctionalTensorMode, dispatch, lib=library)


def on_fake(op: Any, action: Callable[[dict[str, Any]], None]) -> None:
    """Call `action(arguments)`, with those given by name, before the fake that this `custom_op` has now."""
    definition = torch._library.custom_ops.OPDEFS[op._name]
    fake, names = definition._abstract_fn, [each.name for each in op._schema.arguments]

    @definition.register_fake
    def _(*given: Any, **keywords: Any) -> Any:
        action(dict(zip(names, given)) | keywords)
        return fake and fake(*given, **keywords)  # an operator with no results needs none


def on_traced_inputs(action: Callable[[Any, list[Any]], None]) -> None:
    """If Dynamo is tracing, call `action(module, inputs)` when its graph is whole, before any cache is asked for it."""
    converter = sys.modules.get("torch._dynamo.symbolic_convert")
    if tracer := converter and getattr(converter.tls, "current_tx", None):
        graph = tracer.output
        graph.add_graph_finalizer(lambda module: action(module, graph.graphargs))


def may_overlap(tensors: list[Tensor]) -> bool:
    """By the compiler's own cautious rule, for views of one storage."""
    if torch.__version__ >= "2.6":
        return bool(torch._C._dynamo.guards.compute_overlapping_tensors(tensors, symbolic=False))
    analysis: Any = sys.modules["torch._functorch._aot_autograd.input_output_analysis"]
    return bool(analysis.compute_overlapping_inputs(tensors, range(len(tensors))))


def guard_place(source: Any, offset: int, owner: Any) -> None:
    """Have Dynamo compile again unless the input from `source` lies at `offset` in the storage of that from `owner`."""
    from torch._dynamo.guards import install_guard

    def build(builder: Any, guard: Any) -> None:
        x, y = builder.arg_ref(guard), builder.arg_ref(owner.make_guard(build))
        code = [f"{x}.storage_offset() == {offset}", f"{x}.untyped_storage() is {y}.untyped_storage()"]
        builder.add_python_lambda_leaf_guard_to_root(code, code)

    install_guard(source.make_guard(build))


def shares_storage(x: Tensor, y: Tensor) -> bool:
    internals: Any = torch._C
    return internals._is_alias_of(x, y)


def base_of(x: Any) -> Tensor:
    """Under functionalization, what `x` is a view of, or else itself."""
    base = x._inference_mode_base if torch.is_inference_mode_enabled() else x._base
    is_view = base is not None and base.dtype == x.dtype and shares_storage(value_of(x), value_of(base))
    return base if is_view else x


def value_of(x: Any) -> Tensor:
    """Its present value. The wrapper itself keeps the layout that it had before any mutation."""
    return x.from_functional()


def inductor() -> tuple[Any, Any, Any]:
    """Its modules `ir` and `lowering`, which take seconds to import, and the holder of the graph being lowered."""
    from torch._inductor import ir, lowering
    from torch._inductor.virtualized import V

    return ir, lowering, V


@contextmanager
def allocating_from(pool: Any, device: int) -> Iterator[None]:
    """Send the current stream's allocations to a private pool. A `torch.cuda.MemPool` waits for the GPU when freed."""
    internals: Any = torch._C
    end = getattr(internals, "_cuda_endAllocateToPool", None) or internals._cuda_endAllocateCurrentStreamToPool
    internals._cuda_beginAllocateCurrentStreamToPool(device, pool)
    try:
        yield
    finally:
        end(device, pool)


def release_pool(pool: Any, device: int) -> None:
    torch._C._cuda_releasePool(device, pool)


def has_global_hooks() -> bool:
    """Whether a forward hook is registered for every module."""
    return bool(torch.nn.modules.module._global_forward_hooks or torch.nn.modules.module._global_forward_pre_hooks)


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


_forwards: dict[Any, Any] = {kind: kind.forward for kind in (torch.nn.Identity, torch.nn.LayerNorm, torch.nn.Linear)}


def note_forwards(*kinds: Any) -> None:
    """Let `is_plain` take these classes too, for as long as they keep their present `forward`."""
    _forwards.update({kind: kind.forward for kind in kinds})


def is_plain(module: Any, kind: Any) -> bool:
    """Whether calling `module` would run the noted `forward` and nothing else, so that a fast path may stand in."""
    if type(module) is not kind or kind.forward is not _forwards[kind]:
        return False
    if "forward" in module.__dict__ or module._compiled_call_impl is not None:
        return False
    every = torch.nn.modules.module
    if has_global_hooks() or every._global_backward_hooks or every._global_backward_pre_hooks:
        return False
    return not (has_hooks(module) or module._backward_hooks or module._backward_pre_hooks)


def wants_plain_operators() -> bool:
    """Whether a transform or forward-mode derivative is under way, or a program is being traced to be stored."""
    if is_transformed() or is_in_forward_mode():
        return True
    # Up to PyTorch 2.11, Dynamo takes `is_exporting()` for true in any graph.
    return torch.jit.is_tracing() or getattr(torch.compiler, "_is_exporting_flag", False)


def constant_to_dynamo(function: Any) -> Any:
    """As `torch.compiler.assume_constant_result`, which takes seconds to import Dynamo."""
    function._dynamo_marked_constant = True
    return function
