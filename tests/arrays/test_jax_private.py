"""A JAX that has moved its internals loses only the features that need them."""

from calls import output_of, start_python

PROGRAM = """
import jax, jax.numpy as jnp, numpy as np, pkgutil, pytest, wkv7cupy

resolve_name = pkgutil.resolve_name
pkgutil.resolve_name = lambda name: resolve_name(name + "_moved" * name.startswith("jax"))

def total(x):
    return wkv7cupy.token_shift(x, jnp.zeros((1, 2)))[0][0].sum()

x, mesh = jnp.ones((4, 3, 2)), jax.sharding.Mesh(jax.devices("cpu"), ["rows"])
rows = jax.sharding.PartitionSpec("rows")
assert jax.jit(jax.vmap(jax.grad(total)))(x[None]).sum() == 24
with jax.disable_jit():
    assert total(x) == 24
assert jax.shard_map(lambda x: total(x)[None], mesh=mesh, in_specs=rows, out_specs=rows)(x).sum() == 24
with pytest.raises(NotImplementedError, match="cannot divide a call among devices on JAX.*shard_map"):
    jax.jit(total)(jax.device_put(x, jax.sharding.NamedSharding(mesh, rows)))
"""


def test_only_sharding_needs_them():
    output_of(start_python("-c", PROGRAM, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4"))
