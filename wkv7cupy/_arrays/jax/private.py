"""All of JAX's internals that wkv7cupy uses. Each is found when it is needed, so a renamed one breaks only that."""

from __future__ import annotations

import contextlib
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

import jax

_DIVIDING = "divide a call among devices"
_NEEDING_DEVICES = "jax._src.dispatch:prim_requires_devices_during_lowering"


@contextlib.contextmanager
def _needed_to(feature: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise NotImplementedError(
            f"wkv7cupy cannot {feature} on JAX {jax.__version__}, which has moved one of its internals ({error}): "
            "make the call inside jax.shard_map, or use an older JAX"
        ) from error


def _find(name: str, feature: str = _DIVIDING) -> Any:
    with _needed_to(feature):
        return pkgutil.resolve_name(name)


def use_abstract_mesh(mesh: Any) -> Any:
    return _find("jax._src.mesh:use_abstract_mesh", "take sharded arrays")(mesh)


def ask_for_devices(primitive: Any) -> None:
    """Have JAX name the devices when it lowers this, as it does for `custom_partitioning`."""
    with contextlib.suppress(NotImplementedError):  # `devices` raises it, if they are ever needed
        _find(_NEEDING_DEVICES).add(primitive)


def device_count(context: Any) -> int:
    """How many devices run what is being lowered. Inside `shard_map` it is one."""
    axes = getattr(context.module_context, "axis_context", None)
    return getattr(axes, "num_devices", 1)


def devices(context: Any) -> Any:
    _find(_NEEDING_DEVICES)
    with _needed_to(_DIVIDING):
        return context.module_context.axis_context.device_assignment


def add_callback(context: Any, callback: Callable[..., Any]) -> tuple[str, int]:
    """Hand XLA a callback on buffers. Return the target and the index by which `ffi_call` reaches it."""
    with _needed_to(_DIVIDING):
        module = context.module_context
        module.add_host_callback(callback)
        platform = "cpu" if module.platforms[0] == "cpu" else "gpu"
        return f"xla_buffer_python_{platform}_callback", len(module.host_callbacks) - 1


def tiles_of(x: Any) -> tuple[list[int], list[int]] | None:
    """The devices that hold an array's parts, and how many parts each axis has. None if it is not divided."""
    with _needed_to(_DIVIDING):
        if x.sharding and (xla := x.sharding._to_xla_hlo_sharding(x.ndim)).is_tiled():
            return xla.tile_assignment_devices(), xla.tile_assignment_dimensions()
        return None


def tiled(devices: Any, holders: list[int], parts: list[int], copies: int) -> Any:
    """The reverse: a sharding with so many copies of each part. With no `holders` it is replicated."""
    xla = _find("jaxlib.xla_client:OpSharding")()
    if holders:
        with _needed_to(_DIVIDING):
            xla.type, xla.replicate_on_last_tile_dim = type(xla).Type.OTHER, copies > 1
            xla.tile_assignment_dimensions, xla.tile_assignment_devices = parts + [copies] * (copies > 1), holders
    return _find("jax._src.sharding_impls:GSPMDSharding")(devices, xla)
