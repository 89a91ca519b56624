"""State tuning in JAX: a frozen layer learns a task through its initial state alone.

    python examples/tune_state.py

The task is to answer as the same layer does after reading a prompt. Gradient descent finds a state that stands in for
the prompt without ever seeing it.
"""

from __future__ import annotations

import argparse

import jax
import jax.numpy as jnp

import wkv7cupy

VOCABULARY, HEADS, SIZE = 256, 2, 16
BATCH, LENGTH = 8, 32


def frozen_layer(key: jax.Array) -> jax.Array:
    """What each token feeds WKV7, as a table [6, vocabulary, heads, size] of r, w, k, v, a and b."""
    r, w, k, v, gate = jax.random.normal(key, (5, VOCABULARY, HEADS, SIZE))
    unit_key = k / jnp.linalg.norm(k, axis=-1, keepdims=True)
    return jnp.stack([r, w - 4, unit_key, v, -unit_key, unit_key * jax.nn.sigmoid(gate)])


def run(layer: jax.Array, tokens: jax.Array, state: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    r, w, k, v, a, b = layer[:, tokens]
    return wkv7cupy.wkv7(r, w, k, v, a, b, state, decay="logit")


@jax.jit
def step(state: jax.Array, layer: jax.Array, prompted: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    tokens = jax.random.randint(key, (BATCH, LENGTH), 0, VOCABULARY)
    wanted, _ = run(layer, tokens, prompted)

    def loss(state: jax.Array) -> jax.Array:
        y, _ = run(layer, tokens, state)  # one [H, N, N] state serves the whole batch, and its gradient is the sum
        return jnp.mean((y - wanted) ** 2)

    value, gradient = jax.value_and_grad(loss)(state)
    return state - HEADS * SIZE / 4 * gradient, value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=50)
    steps = parser.parse_args().steps

    layer_key, prompt_key, data_key = jax.random.split(jax.random.key(0), 3)
    layer = frozen_layer(layer_key)
    _, prompted = run(layer, jax.random.randint(prompt_key, (1, 100), 0, VOCABULARY), None)

    state = jnp.zeros((HEADS, SIZE, SIZE))
    for i in range(steps):
        state, loss = step(state, layer, prompted, jax.random.fold_in(data_key, i))
        if i % 10 == 0:
            print(f"step {i:3}  loss {float(loss):.2e}")
    distance = jnp.linalg.norm(state - prompted[0]) / jnp.linalg.norm(prompted[0])
    print(f"relative distance from the prompt's state: {float(distance):.1e}")


if __name__ == "__main__":
    main()
