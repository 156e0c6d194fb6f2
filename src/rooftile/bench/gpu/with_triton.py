"""The peers in Triton. The matmuls mask nothing, so a band of tiles must divide the operands."""
# mypy: ignore-errors

from functools import partial

import torch
import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources
from triton.tools.tensor_descriptor import TensorDescriptor

# A tile's rows, columns and depth; the warps; and the stages of the pipeline.
TILINGS = (
    (128, 256, 64, 8, 3),
    (128, 256, 64, 8, 4),
    (256, 128, 64, 8, 3),
    (128, 128, 64, 4, 4),
    (128, 128, 32, 4, 4),
)
BAND = tl.constexpr(8)  # rows of tiles that are walked together, so that they share the L2 cache


@triton.jit
def add(x, y, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    tl.store(out + at, tl.load(x + at, inside) + tl.load(y + at, inside), inside)


@triton.jit
def _corner(tile, n, M: tl.constexpr, N: tl.constexpr):
    in_band = BAND * (n // N)
    return (tile // in_band * BAND + tile % BAND) * M, tile % in_band // BAND * N


@triton.jit
def by_pointers(a, b, c, n, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    top, left = _corner(tl.program_id(0), n, M, N)
    rows, columns = top + tl.arange(0, M)[:, None], left + tl.arange(0, N)[None, :]
    a += rows * n + tl.arange(0, K)[None, :]
    b += tl.arange(0, K)[:, None] * n + columns
    total = tl.zeros((M, N), tl.float32)
    for _ in range(n // K):
        total = tl.dot(tl.load(a), tl.load(b), total)
        a += K
        b += K * n
    tl.store(c + rows * n + columns, total.to(c.dtype.element_ty))


@triton.jit
def persistent(a, b, c, n, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, CUBES: tl.constexpr):
    """Through the copy engine. Half a tile is stored at a time, which leaves room for a stage."""
    finished = tl.program_id(0) - CUBES  # counted apart, so that the stores don't hold up the loads
    for tile in tl.range(tl.program_id(0), (n // M) * (n // N), CUBES, flatten=True):
        top, left = _corner(tile, n, M, N)
        total = tl.zeros((M, N), tl.float32)
        for step in range(n // K):
            total = tl.dot(a.load([top, step * K]), b.load([step * K, left]), total)
        finished += CUBES
        row, column = _corner(finished, n, M, N)
        first, second = total.to(c.dtype).reshape(M, 2, N // 2).permute(0, 2, 1).split()
        c.store([row, column], first)
        c.store([row, column + N // 2], second)


def candidates(a, b, c, cores):
    """Each config's launch for the product of two square matrices, by name."""
    n, found = len(a), {}
    for m, width, k, warps, stages in TILINGS:
        name = f"{m}x{width}x{k}, {warps} warps, {stages} stages"
        options = {"M": m, "N": width, "K": k, "num_warps": warps, "num_stages": stages}
        tiles = (n // m) * (n // width)
        found[name] = partial(by_pointers[(tiles,)], a, b, c, n, **options)
        boxes = (a, [m, k]), (b, [k, width]), (c, [m, width // 2])
        maps = [TensorDescriptor.from_tensor(*box) for box in boxes]
        launch = persistent[(cores,)]
        found[f"{name}, persistent"] = partial(launch, *maps, n, CUBES=cores, **options)
    return found


def matmuls(a, b, c):
    """Those candidates that fit the GPU, compiled."""
    found = candidates(a, b, c, torch.cuda.get_device_properties(a.device).multi_processor_count)
    for name, launch in list(found.items()):
        try:
            launch()
        except OutOfResources:
            del found[name]
    return found
