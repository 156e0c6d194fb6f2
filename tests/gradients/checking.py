"""Takes the gradients of one launch, and compares them with finite differences."""

import numpy as np

import rooftile as rt


@rt.kernel
def weigh(x, weights, loss):
    i = rt.position()
    loss[0] += loss.dtype((np.conjugate(weights[i]) * x[i]).real)


@rt.kernel
def touch(x, loss):
    """A tape refuses a source that the loss does not depend on."""
    loss[0] += 0 * loss.dtype(x[(0,) * x.ndim].real)


def gradients_of(launcher, arguments, weights, sources, device="cpu"):
    """Of the sum of the arrays that have `weights`, times those, after a launch on copies."""
    given = {
        name: rt.asarray(x.copy(order="K"), device) if isinstance(x, np.ndarray) else x
        for name, x in arguments.items()
    }
    wide = any(x.real.itemsize == 8 for x in weights.values())
    loss = rt.zeros(1, rt.f64 if wide else rt.f32, device)
    with rt.Tape() as tape:
        for name in sources:
            touch.over(1)(given[name], loss)
        launcher(*given.values())
        for name, weight in weights.items():
            weigh.over(weight.shape)(given[name], rt.asarray(weight, device), loss)
    return {
        name: x.numpy() for name, x in tape.gradient(loss, {n: given[n] for n in sources}).items()
    }


def agrees_with_differences(launcher, arguments, written, device):
    """For every array of floats, along a random direction. The differences are the simulator's."""
    random = np.random.default_rng(0)
    floats = [name for name, x in arguments.items() if np.asarray(x).dtype == float]
    weights = {name: random.normal(size=arguments[name].shape) for name in written}

    def loss(name, step):
        given = {key: np.copy(x) if key in floats else x for key, x in arguments.items()}
        given[name] += step
        with rt.settings(device="sim"):
            launcher(*given.values())
        return sum((weights[key] * given[key]).sum() for key in written)

    for name, gradient in gradients_of(launcher, arguments, weights, floats, device).items():
        step = 1e-6 * random.normal(size=gradient.shape)
        want, parts = (loss(name, step) - loss(name, -step)) / 2, gradient * step
        assert abs(parts.sum() - want) < 1e-6 * np.abs(parts).sum() + 1e-14, name
