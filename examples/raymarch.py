"""A ray marcher in one kernel: soft shadows, ambient occlusion and reflections.

    pip install '.[examples]'
    python examples/raymarch.py scene.png

The scene is a function that gives the distance to the nearest surface, so a ray can safely step
that far. Each unit draws one pixel, and its vectors are NumPy's arrays.
"""

import argparse
import sys
import time
from collections.abc import Sequence

import numpy as np
from PIL import Image

import rooftile as rt

f32 = np.float32
FAR = 30.0  # a ray that gets this far has hit the sky
EYE = 0.8, 2.1, 5.4
UP = f32([0, 1, 0])
SUN = f32([-6, 7, 2]) / f32(89) ** 0.5
HAZE, ZENITH = f32([0.85, 0.8, 0.78]), f32([0.15, 0.35, 0.8])
MIRROR = f32([1.55, 0.7, 0.5])  # the middle of the ball
TILT = f32([[0.8, 0.36, -0.48], [0, 0.8, 0.6], [0.6, -0.48, 0.64]])


def unit(v):
    return v / np.linalg.norm(v)


def ball(p):
    return np.linalg.norm(p - MIRROR) - 0.7


def lattice(p):
    """A gyroid's thin wall, cut to a sphere."""
    q = p - f32([-0.2, 1.1, -0.4])
    wall = abs(np.sin(6 * q) @ np.cos(6 * np.roll(q, 1))) / 9 - 0.035
    return np.maximum(np.linalg.norm(q) - 1.1, wall)


def ring(p):
    q = TILT @ (p - f32([-1.75, 0.56, 1.0]))
    return np.linalg.norm([np.linalg.norm(q[::2]) - 0.55, q[1]]) - 0.2


def distances(p):
    return np.array([p[1], ball(p), lattice(p), ring(p)])


@rt.function
def march(start, direction):
    """How far the ray goes before it hits something."""
    far = f32(0.01)
    for _ in range(160):
        step = distances(start + far * direction).min()
        if step < 3e-4 * far or far > FAR:
            break
        far += step
    return far


@rt.function
def sunlight(p):
    """The nearer a ray to the sun passes to a surface, the deeper `p` lies in its shadow."""
    light, far = f32(1), f32(0.03)
    while far < 5 and light > 0.01:
        step = distances(p + far * SUN).min()
        light = min(light, 12 * step / far)
        far += max(step, 0.02)
    return max(light, 0)


@rt.function
def normal_at(p):
    """The distance's gradient, from the corners of a small tetrahedron."""
    slope, corners = np.zeros(3, f32), f32([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])
    for k in range(4):
        slope += corners[k] * distances(p + 1e-3 * corners[k]).min()
    return unit(slope)


def sky(direction):
    glow = np.maximum(direction @ SUN, 0) ** 64
    return HAZE + (ZENITH - HAZE) * np.sqrt(np.maximum(direction[1], 0)) + 3 * glow


@rt.function
def surface(p):
    """The colour at `p`, and the share of light that it mirrors."""
    nearest = distances(p).argmin()
    if nearest == 0:
        is_dark = np.floor(p[::2]).sum() % 2 == 0
        return f32([0.16, 0.17, 0.2]) if is_dark else f32([0.6, 0.58, 0.55]), f32(0.08)
    colours = f32([[0.3, 0.25, 0.15], [0.9, 0.25, 0.04], [0.02, 0.4, 0.42]])
    return colours[nearest - 1], f32([0.8, 0.03, 0.1])[nearest - 1]


@rt.function
def colour_along(start, direction):
    colour, share = np.zeros(3, f32), f32(1)
    for _ in range(3):
        far = march(start, direction)
        if far > FAR:
            return colour + share * sky(direction)
        p = start + far * direction
        normal, (paint, shine) = normal_at(p), surface(p)
        openness = np.clip(distances(p + 0.2 * normal).min() / 0.2, 0.15, 1)
        direct = np.maximum(normal @ SUN, 0) * sunlight(p + 0.01 * normal)
        lit = paint * (direct * f32([1.5, 1.3, 1.05]) + 0.22 * openness * (HAZE + ZENITH))
        shine += (1 - shine) * 0.5 * (1 - abs(normal @ direction)) ** 5
        clear = 1 - (far / FAR) ** 2
        colour += share * (clear * (1 - shine) * lit + (1 - clear) * HAZE)
        share *= clear * shine
        start, direction = p + 0.01 * normal, direction - 2 * (normal @ direction) * normal
    return colour


@rt.function
def pixel(row, column, shape, eye, samples):
    ahead = unit(f32([0, 0.75, 0]) - eye)
    right = unit(np.cross(ahead, UP))
    camera = np.stack([right, np.cross(ahead, right), ahead], axis=1)
    total = np.zeros(3, f32)
    for k in range(samples):
        within = (0.5 + k * f32([0.7549, 0.5698])) % 1  # spread evenly over the pixel
        x, y = (f32([column, row]) + within - f32([shape[1], shape[0]]) / 2) / shape[0]
        total += colour_along(eye, unit(camera @ f32([x, y, 1.5])))
    exposed = 1 - np.exp(-1.4 * total / samples)
    return 255 * exposed ** (1 / 2.2)


@rt.kernel(fast_math=True)
def draw(image: rt.Tensor, eye: rt.Tensor, samples: int):
    row, column = rt.position()
    image[row, column, :3] = pixel(row, column, image.shape, eye[:3].copy(), samples)


def render(width: int, height: int, eye: Sequence[float], samples: int) -> np.ndarray:
    image = rt.empty((height, width, 3), rt.u8)
    draw.over((height, width))(image, rt.asarray(f32(eye)), samples)
    return image.numpy()


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Draw a scene by marching rays.")
    parser.add_argument("image", help="the file to write, such as scene.png")
    parser.add_argument("--size", type=positive, nargs=2, default=(960, 540), metavar=("W", "H"))
    parser.add_argument("--samples", type=positive, default=4, help="rays for each pixel")
    args = parser.parse_args(argv)
    try:
        render(1, 1, EYE, 1)  # compiles
        start = time.perf_counter()
        image = render(*args.size, EYE, args.samples)
        seconds = time.perf_counter() - start
        Image.fromarray(image).save(args.image)
    except (OSError, ValueError, rt.Error) as error:
        sys.exit(f"error: {error}")
    print(f"{args.image}: {image.size // 3 * args.samples:,} rays in {seconds:.2f} s")


if __name__ == "__main__":
    main()
