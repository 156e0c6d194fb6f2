"""Blocks of jelly fall into a breaking wave, and the film is saved as a GIF.

    pip install '.[examples]'
    python examples/splash.py splash.gif

This is the material point method, with moving least squares (Hu and others, 2018). Particles carry
the matter. In each step they spread their momentum over a grid, where it meets gravity and the
walls, and then take their new velocities from it. The tank is 1 high, and every particle weighs 1.
"""

import argparse
import sys
import time
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

import rooftile as rt

f32 = np.float32
CELLS = 64  # of the grid, along the tank's height
WIDTH = 1.5
WALL = 3  # cells thick
STEP, STEPS_IN_A_FRAME = 2e-4, 60
GRAVITY, IDENTITY = f32([0, -9.8]), np.eye(2, dtype=f32)
BULK, SHEAR = 400.0, 25.0  # how hard matter resists squeezing, and jelly a change of shape
WATER = 0  # the other kinds are jellies
COLOURS = f32([[0.1, 0.45, 0.9], [0.95, 0.25, 0.3], [1, 0.75, 0.15], [0.35, 0.8, 0.4]])


@rt.struct
class Particles:
    kind: rt.Tensor
    place: rt.Tensor
    velocity: rt.Tensor
    swirl: rt.Tensor  # the velocity's gradient
    strain: rt.Tensor  # the matrix that took its first shape to its present one


@rt.function
def nodes_near(place):
    """The nine nodes around a place, each with its weight and the way from the place to it."""
    nearest = np.rint(place * CELLS)
    off = place * CELLS - nearest
    weights = (0.5 - off) ** 2 / 2, 0.75 - off**2, (0.5 + off) ** 2 / 2
    for i, j in rt.unroll(np.ndindex(3, 3)):
        node = int(nearest[0]) + i - 1, int(nearest[1]) + j - 1
        yield node, weights[i][0] * weights[j][1], (f32([i - 1, j - 1]) - off) / CELLS


@rt.function
def spread_one(i, particles, grid):
    swirl = particles.swirl[i, :2, :2].copy()
    strain = (IDENTITY + STEP * swirl) @ particles.strain[i, :2, :2]
    volume = np.clip(np.linalg.det(strain), 0.3, 3)
    if particles.kind[i] == WATER:  # it forgets its shape, and cannot pull
        volume = min(volume, 1)
        strain = IDENTITY * np.sqrt(volume)
        stress = IDENTITY * BULK * (volume - 1)
    else:
        stress = SHEAR * (strain @ strain.T - IDENTITY) + BULK / 4 * np.log(volume) * IDENTITY
    particles.strain[i, :2, :2] = strain
    push, velocity = swirl - 4 * CELLS**2 * STEP * stress, particles.velocity[i, :2].copy()
    for (x, y), weight, way in nodes_near(particles.place[i, :2]):
        grid[x, y, :3] += weight * f32([*(velocity + push @ way), 1])  # momentum, and mass


@rt.kernel
def spread(particles, grid: rt.Tensor):
    spread_one(rt.position(), particles, grid)


@rt.kernel
def accelerate(grid: rt.Tensor, flow: rt.Tensor):
    x, y = rt.position()
    node, last = np.array([x, y]), np.array(grid.shape[:2]) - 1
    velocity = grid[x, y, :2] / max(grid[x, y, 2], 1e-9) + STEP * GRAVITY
    into_a_wall = np.where(velocity < 0, node <= WALL, node >= last - WALL)
    flow[x, y, :2] = np.where(into_a_wall, 0, velocity)
    grid[x, y, :3] = 0


@rt.kernel
def move(particles, flow: rt.Tensor):
    i = rt.position()
    velocity, swirl = np.zeros(2, f32), np.zeros((2, 2), f32)
    for (x, y), weight, way in nodes_near(particles.place[i, :2]):
        part = weight * flow[x, y, :2]
        velocity += part
        swirl += np.outer(part, way)
    particles.place[i, :2] += STEP * velocity
    particles.velocity[i, :2] = velocity
    particles.swirl[i, :2, :2] = 4 * CELLS**2 * swirl


@rt.kernel
def splat(particles, canvas: rt.Tensor):
    """Add a soft disc of each particle's colour. Fast water is white."""
    i = rt.position()
    height, width = canvas.shape[:2]
    middle, radius = particles.place[i, :2] * height, f32(height) / CELLS * 0.8
    colour = COLOURS[particles.kind[i]]
    if particles.kind[i] == WATER:
        colour = colour + (1 - colour) * min(np.linalg.norm(particles.velocity[i, :2]) / 5, 1) ** 2
    low, high = (middle - radius).astype(np.int32), (middle + radius).astype(np.int32) + 1
    for y in range(max(low[1], 0), min(high[1], height)):
        for x in range(max(low[0], 0), min(high[0], width)):
            away = (f32([x, y]) - middle) / radius
            canvas[height - 1 - y, x, :4] += max(1 - away @ away, 0) ** 2 * f32([*colour, 1])


@rt.kernel
def shade(canvas: rt.Tensor, image: rt.Tensor):
    """Where the discs are thick there is matter, which is lit from above."""
    row, column = rt.position()
    thickness, above = canvas[row, column, 3], canvas[max(row - 2, 0), column, 3]
    gleam = 0.5 * (min(thickness, 1) - min(above, 1))
    colour = canvas[row, column, :3] / max(thickness, 1e-6) + gleam
    ground = f32([0.05, 0.07, 0.12]) * (1 + f32(row) / len(image))
    cover = np.clip(4 * thickness - 1, 0, 1)
    image[row, column, :3] = 255 * np.clip(ground + cover * (colour - ground), 0, 1)


def scene() -> Particles:
    """A column of water on the left, and three jellies in the air. A cell holds four particles."""
    boxes = [(0.06, 0.06, 0.5, 0.7), (0.7, 0.45, 0.16, 0.16), (0.95, 0.7, 0.16, 0.16)]
    boxes += [(1.15, 0.3, 0.2, 0.12)]
    gap = 0.5 / CELLS
    parts = [np.mgrid[x : x + w : gap, y : y + h : gap].reshape(2, -1).T for x, y, w, h in boxes]
    place = np.concatenate(parts)
    place += np.random.default_rng(0).uniform(-gap / 4, gap / 4, place.shape)
    kind = np.repeat(np.arange(len(parts), dtype=np.int32), [len(part) for part in parts])
    strain = np.tile(IDENTITY, (len(place), 1, 1))
    fields = kind, f32(place), np.zeros_like(place, f32), np.zeros_like(strain), strain
    return Particles(*(rt.asarray(np.ascontiguousarray(field)) for field in fields))


def film(particles: Particles, frames: int, height: int) -> Iterator[np.ndarray]:
    count, nodes = len(particles.kind), (int(WIDTH * CELLS) + 1, CELLS + 1)
    grid, flow = rt.zeros((*nodes, 3), rt.f32), rt.zeros((*nodes, 2), rt.f32)
    size = height, int(WIDTH * height)
    for _ in range(frames):
        for _ in range(STEPS_IN_A_FRAME):
            spread.over(count)(particles, grid)
            accelerate.over(nodes)(grid, flow)
            move.over(count)(particles, flow)
        canvas, image = rt.zeros((*size, 4), rt.f32), rt.empty((*size, 3), rt.u8)
        splat.over(count)(particles, canvas)
        shade.over(size)(canvas, image)
        yield image.numpy()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Film water and jelly in a tank.")
    parser.add_argument("film", help="the file to write, such as splash.gif")
    parser.add_argument("--frames", type=int, default=150)
    parser.add_argument("--height", type=int, default=320, help="in pixels")
    args = parser.parse_args(argv)
    if min(args.frames, args.height) < 1:
        parser.error("--frames and --height must be positive")
    try:
        start, particles = time.perf_counter(), scene()
        first, *rest = map(Image.fromarray, film(particles, args.frames, args.height))
        seconds = time.perf_counter() - start
        first.save(args.film, "GIF", save_all=True, append_images=rest, duration=30, loop=0)
    except (OSError, rt.Error) as error:
        sys.exit(f"error: {error}")
    steps = args.frames * STEPS_IN_A_FRAME
    print(f"{args.film}: {steps:,} steps of {len(particles.kind):,} particles in {seconds:.1f} s")


if __name__ == "__main__":
    main()
