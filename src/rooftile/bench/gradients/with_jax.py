"""The simulations in JAX: a `lax.scan` each, with the whole gradient under one `jit`."""
# mypy: ignore-errors

import jax
import jax.numpy as jnp

COURANT, DT = 0.2, 0.01


def wave(speed, start, seen, steps):
    def step(fields, _):
        before, now = fields
        padded = jnp.pad(now, 1, mode="edge")
        around = padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]
        return (now, 2 * now - before + COURANT * speed**2 * (around - 4 * now)), None

    (_, now), _ = jax.lax.scan(step, (start, start), length=steps)
    return jnp.sum((now - seen) ** 2)


def springs(stiffness, velocity, place, ends, rest, target, steps):
    a, b = ends[:, 0], ends[:, 1]

    def step(state, _):
        place, velocity = state
        way = place[b] - place[a]
        tension = (stiffness * (1 - rest / jnp.linalg.norm(way, axis=1)))[:, None] * way
        velocity = velocity + DT * jnp.zeros_like(place).at[a].add(tension).at[b].add(-tension)
        return (place + DT * velocity, velocity), None

    (place, _), _ = jax.lax.scan(step, (place, velocity), length=steps)
    return jnp.sum((place - target) ** 2)


def scan(x, delta, a, b, c, target):
    def step(state, given):
        x, delta, b, c = given
        state = jnp.exp(delta[..., None] * a) * state + (delta * x)[..., None] * b[:, None]
        return state, jnp.sum(state * c[:, None], axis=-1)

    by_time = [array.swapaxes(0, 1) for array in (x, delta, b, c)]
    _, y = jax.lax.scan(step, jnp.zeros((len(x), *a.shape)), by_time)
    return jnp.sum((y.swapaxes(0, 1) - target) ** 2)


def prepare(name, sources, others):
    given = [x if isinstance(x, int) else jnp.asarray(x) for x in (*sources, *others)]
    gradient = jax.grad(globals()[name], range(len(sources)))
    counts = [at for at, x in enumerate(given) if isinstance(x, int)]
    compiled = jax.jit(gradient, static_argnums=counts)
    return lambda: jax.block_until_ready(compiled(*given))
