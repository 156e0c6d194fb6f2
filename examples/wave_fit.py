"""Finds what is hidden in a tank from recordings at its rim, and plots it.

    pip install '.[plot]'
    python examples/wave_fit.py wave_fit.png

Loudspeakers send a pulse each through the tank, and microphones record what arrives. The wave's
speed at each point is then fitted by gradient descent, until the simulation gives those recordings.
Each gradient comes from a tape, so there is no adjoint here to derive.
"""

import argparse
import sys
import time
from collections.abc import Iterator, Sequence

import numpy as np

import rooftile as rt

SPEAKERS, MICROPHONES = 6, 48
WATER = 0.5  # its speed, in cells for each step. Over 0.7 the simulation would be unstable
DAMPING = 0.004


@rt.kernel
def advance(before, now, speed, speakers, pulse: float, following):
    """A step of the wave equation. Each speaker has a tank of its own, along the first axis."""
    shot, y, x = rt.position()
    last = len(speed) - 1
    around = now[shot, max(y - 1, 0), x] + now[shot, min(y + 1, last), x]
    around += now[shot, y, max(x - 1, 0)] + now[shot, y, min(x + 1, last)]
    here = now[shot, y, x]
    push = pulse if y == speakers[shot, 0] and x == speakers[shot, 1] else 0
    coasting = here + (1 - DAMPING) * (here - before[shot, y, x])
    following[shot, y, x] = coasting + speed[y, x] ** 2 * (around - 4 * here) + push


@rt.kernel
def listen(now, microphones, heard):
    shot, m = rt.position()
    heard[shot, m] = now[shot, microphones[m, 0], microphones[m, 1]]


@rt.kernel
def add_misfit(heard, recorded, loss):
    at = rt.position()
    loss[0] += (heard[at] - recorded[at]) ** 2


def ring(count: int, side: int) -> np.ndarray:
    """The rows and columns of places around the tank's rim."""
    angles = 2 * np.pi * (np.arange(count) + 0.5) / count
    return np.int32(side * (0.5 + 0.45 * np.stack([np.sin(angles), np.cos(angles)], axis=1)))


def simulate(speed: np.ndarray) -> np.ndarray:
    """What each microphone hears at each step, from each speaker."""
    side = len(speed)
    speakers, microphones, steps = ring(SPEAKERS, side), ring(MICROPHONES, side), 3 * side
    phase = (np.arange(steps) * 8 / side - 3) ** 2
    pulses = (1 - 2 * phase) * np.exp(-phase)
    heard = np.empty((steps, SPEAKERS, MICROPHONES), np.float32)
    before = now = np.zeros((SPEAKERS, side, side), np.float32)
    for t, pulse in enumerate(pulses.tolist()):
        following = np.empty_like(now)
        advance.over(now.shape)(before, now, speed, speakers, pulse, following)
        before, now = now, following
        listen.over(heard.shape[1:])(now, microphones, heard[t])
    return heard


def misfit_and_gradient(speed: np.ndarray, recorded: np.ndarray) -> tuple[float, np.ndarray]:
    loss = np.zeros(1)
    with rt.Tape() as tape:
        add_misfit.over(recorded.shape)(simulate(speed), recorded, loss)
    return loss[0], tape.gradient(loss, speed)


def hidden_speed(side: int) -> np.ndarray:
    """Water, with a fast disc and a slow bar in it."""
    y, x = np.mgrid[:side, :side] / side
    disc = 1 / (1 + np.exp((np.hypot(y - 0.38, x - 0.6) - 0.12) * 80))
    bar = np.exp(-(((y - 0.64) / 0.06) ** 4) - ((x - 0.45) / 0.2) ** 4)
    return np.float32(WATER * (1 + 0.12 * disc - 0.1 * bar))


def fit(speed: np.ndarray, recorded: np.ndarray, rounds: int) -> Iterator[float]:
    """Improves `speed` in place by Adam's method, and gives the misfit before each round."""
    mean, square = np.zeros((2, *speed.shape), np.float32)
    y, x = np.mgrid[: len(speed), : len(speed)] / len(speed) - 0.5
    inside = np.hypot(y, x) < 0.4  # the water around the speakers is known
    for n in range(1, rounds + 1):
        misfit, gradient = misfit_and_gradient(speed, recorded)
        mean += 0.15 * (gradient * inside - mean)
        square += 0.01 * (np.mean((gradient * inside) ** 2) - square)
        speed -= 0.004 * mean / (1 - 0.85**n) / np.sqrt(square / (1 - 0.99**n))
        np.clip(speed, 0.3, 0.7, out=speed)
        yield misfit


def plot(path: str, truth: np.ndarray, found: np.ndarray, misfits: Sequence[float]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.4), layout="constrained")
    *maps, curve = figure.subplots(1, 3)
    for axes, speed, title in zip(maps, (truth, found), ("Hidden speed", "Fitted"), strict=True):
        image = axes.imshow(speed, cmap="RdBu_r", vmin=0.87 * WATER, vmax=1.13 * WATER)
        axes.plot(*ring(MICROPHONES, len(speed)).T[::-1], "k.", markersize=3)
        axes.plot(*ring(SPEAKERS, len(speed)).T[::-1], "k*")
        axes.set(title=title, xticks=[], yticks=[])
    figure.colorbar(image, ax=maps, label="cells for each step")
    curve.semilogy(np.divide(misfits, misfits[0]))
    curve.set(title="Misfit", xlabel="round")
    figure.savefig(path, dpi=80)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Fit a wave's speed to recordings.")
    parser.add_argument("plot", help="the file to write, such as wave_fit.png")
    parser.add_argument("--side", type=int, default=96, help="the tank's, in cells")
    parser.add_argument("--rounds", type=int, default=80)
    args = parser.parse_args(argv)
    if args.side < 16 or args.rounds < 1:
        parser.error("--side must be at least 16, and --rounds at least 1")
    try:
        start, truth = time.perf_counter(), hidden_speed(args.side)
        speed = np.full_like(truth, WATER)
        misfits = list(fit(speed, simulate(truth), args.rounds))
        seconds = time.perf_counter() - start
        plot(args.plot, truth, speed, misfits)
    except ImportError:
        sys.exit("error: the plot needs matplotlib: pip install '.[plot]'")
    except (OSError, ValueError, rt.Error) as error:
        sys.exit(f"error: {error}")
    fall = misfits[0] / misfits[-1]
    print(f"{args.plot}: the misfit fell {fall:,.0f}-fold in {args.rounds} rounds, {seconds:.1f} s")


if __name__ == "__main__":
    main()
