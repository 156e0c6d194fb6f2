"""What a fast and accurate matmul asks of the language: runs, pairs, and views that pack."""

import numpy as np
import pytest

import rooftile as rt
from rooftile import tile
from rooftile.tile import Level, Levels, Partitioning, Reader, Space, primitives
from tests.devices import DEVICES
from tests.tile.cases import LEVELS, SPACE, integers, run
from tests.tile.primitives.cases import H100

M, N, K = SPACE.values()
A, B = integers(M, K), integers(K, N, seed=1)
PANELS = Levels.leaf(m=3, n=8, k=2).walk(k=3).walk(m=2, n=2).walk_every("k").cubes("m", "n")


def multiply(body, a=A, b=B, levels=PANELS, device="cpu", plane_dim=1, matrix=None):
    """What `body(cube, acc, a, b)` accumulates."""

    def kernel(p, a: rt.Tensor, b: rt.Tensor, c: rt.Tensor):
        for cube in primitives.by_role(p) if matrix and p.fillers() else p:
            out = tile.view(c, "m", "n").at(cube)
            acc = tile.accumulator(out, c.dtype, matrix=matrix)
            body(cube, acc, a, b)
            out.store(acc)

    p = Partitioning(Space(m=len(a), n=b.shape[1], k=len(b)), levels).all_dynamic()
    c = np.zeros((len(a), b.shape[1]), "f4" if a.dtype.kind == "f" else "i4")
    return run(kernel, p, a, b, c, device=device, plane_dim=plane_dim)


def views(a, b):
    return tile.view(a, "m", "k"), tile.view(b, "k", "n")


def in_runs(terms, axis="k", inside=lambda acc: None):
    @rt.function
    def body(cube, acc, a, b):
        for part in acc.runs(axis, terms):
            acc.at(part).mma(*views(a, b))
            inside(acc)

    return body


@pytest.mark.parametrize("device", DEVICES)
def test_runs_keep_what_a_plain_sum_rounds_away(device):
    a, b = np.ones((2, 36), "f4"), np.zeros((36, 3), "f4")
    b[::4], b[0] = 1, 1 << 25
    got = multiply(in_runs(3), a, b, LEVELS["planes"], device, 4)
    assert (got == (1 << 25) + 8).all()


def test_a_product_is_over_the_run_whichever_view_is_at_it():
    @rt.function
    def body(cube, acc, a, b):
        lhs, rhs = views(a, b)
        for part in acc.runs("k", 6):
            acc.mma(lhs.at(cube), rhs.at(part))

    assert (multiply(body) == A @ B).all()


def test_views_that_end_at_different_places_do_not_multiply():
    def body(cube, acc, a, b):
        lhs, rhs = views(a, b)
        acc.mma(lhs.at(cube.until(k=5)), rhs.at(cube.until(k=3)))

    with pytest.raises(rt.CompileError, match="do not line up"):
        multiply(body)


def test_carrying_works_on_numbers_and_tiles():
    @rt.kernel
    def add_up(p, x, out):
        total = rest = tile.full(0, rt.f32, n=4)
        for step in p:
            total, rest = tile.carry(total, rest + tile.view(x, "m", "n").at(step).load().sum("m"))
        tile.view(out, "n").at(p).store(total)

    x, out = np.ones((9, 4), "f4"), np.zeros(4, "f4")
    x[0] = 1 << 25
    add_up[Partitioning(Space(m=9, n=4), Levels.leaf(m=1, n=4).walk_every("m"))](x, out)
    assert (out == (1 << 25) + 8).all()


@rt.function
def leaving(cube, acc, a, b):
    for part in acc.runs("k", 6):
        if part.origin("k") > 0:
            break


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (in_runs(6, "m"), "an axis that an accumulator"),
        (in_runs(0), "at least 1 term"),
        (in_runs(6, inside=lambda acc: acc.store(0)), "only the latest run"),
        (in_runs(6, inside=lambda acc: acc.store(acc, through=lambda t, _: t)), "latest run"),
        (leaving, "would lose the earlier runs"),
    ],
)
def test_runs_refuse_what_would_lose_a_total(body, message):
    with pytest.raises(rt.CompileError, match=message):
        multiply(body)


def of_bytes(k, turned, dtype="i1"):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    a, b = (np.random.default_rng(k).integers(low, high + 1, (n, k)).astype(dtype) for n in (7, 19))
    return (np.asfortranarray(a), b.T) if turned else (a, np.ascontiguousarray(b.T))


def in_pairs(regions):
    @rt.function
    def body(cube, acc, a, b):
        for step, (lhs, rhs) in tile.staged(cube, *views(a, b), dtype=rt.i16, dense=("k", None)):
            for region in regions(step):
                acc.at(region).mma(lhs, rhs)

    return body


@pytest.mark.parametrize(
    ("k", "leaf", "turned", "dtype", "regions"),
    [
        (37, 2, False, "i1", lambda step: [step]),
        (37, 16, True, "u1", lambda step: [step]),
        (20, 3, True, "i1", lambda step: [step]),
        (23, 2, False, "i1", lambda step: step.over(Level.every(k=3))),
    ],
)
def test_bytes_staged_as_i16_multiply_exactly(k, leaf, turned, dtype, regions):
    a, b = of_bytes(k, turned, dtype)
    levels = Levels.leaf(m=3, n=8, k=leaf).walk(m=2, n=2).walk_every("k").cubes("m", "n")
    assert (multiply(in_pairs(regions), a, b, levels) == a.astype(int) @ b).all()


def test_a_stage_of_pairs_loads_as_its_elements():
    def kernel(p, a, out):
        for cube in p:
            for step, (stage,) in tile.staged(cube, tile.view(a, "m", "k"), dtype=rt.i16):
                tile.view(out, "m", "k").at(step).store(stage.load())

    a = of_bytes(13, False)[0]
    p = Partitioning(Space(m=7, k=13), Levels.leaf(m=4, k=5).walk_every("k").cubes("m"))
    assert (run(kernel, p, a, np.zeros((7, 13), "i2"), device="cpu", plane_dim=1) == a).all()


def first_term_of_each_step(**options):
    @rt.function
    def body(cube, acc, a, b):
        for step, (lhs, rhs) in tile.staged(cube, *views(a, b), **options):
            acc.mma(lhs.at(step.until(k=step.origin("k") + 1)), rhs)

    return body


def test_a_product_of_stages_ends_where_until_says():
    got = multiply(first_term_of_each_step(), A, B, LEVELS["planes"], "sim", 4)
    assert (got == A[:, ::2] @ B[::2]).all()
    a, b = of_bytes(13, False)
    got = multiply(first_term_of_each_step(dtype=rt.i16), a, b)
    assert (got == a[:, ::6].astype(int) @ b[::6]).all()


@rt.function
def short_bulk_walk(cube, acc, a, b):
    walk = cube.until(k=100)
    for step, (lhs, rhs) in tile.staged(walk, *views(a, b), depth=2, readers=Reader.BULK):
        acc.at(step).mma(lhs, rhs)


@pytest.mark.parametrize(
    ("body", "fillers", "message"),
    [
        (first_term_of_each_step(depth=2, readers=Reader.ASYNC), 0, "takes whole steps"),
        (short_bulk_walk, 4, "cannot end a walk"),
    ],
)
def test_matrix_instructions_refuse_an_end_that_they_would_overrun(body, fillers, message):
    walk = Levels.leaf(m=64, n=64, k=64).plane_groups(4, m=1).walk_every("k").filled_by(fillers)
    a = np.ones((128, 128), "f2")
    with pytest.raises(rt.CompileError, match=message):
        multiply(body, a, a, walk.cubes("m", "n"), H100, None, "f16")


@pytest.mark.parametrize(("device", "plane_dim", "factor"), [("cpu", 1, 2), ("sim", 4, 1)])
def test_a_view_packs_its_own_stage_where_a_cube_is_one_unit(device, plane_dim, factor):
    """Its two ways disagree here, to show which one ran."""

    @rt.function
    def body(cube, acc, a, b):
        def element(k, n, width=0):
            return b.load((k, n), width) if width else b[k, n]

        def pack(stage, step):
            panel = stage.shape[2]
            for k in range(step.size("k")):
                for n in range(step.size("n")):
                    value = b[step.origin("k") + k, step.origin("n") + n]
                    stage[n // panel, k, n % panel] = 2 * value

        rhs = tile.view(element, "k", "n", dtype=rt.f32, vectors_along="n", pack=pack)
        assert rhs.vectors_along == "n" and views(a, b)[0].vectors_along == "k"
        for step, (left, right) in tile.staged(cube, views(a, b)[0], rhs):
            acc.at(step).mma(left, right)

    assert (multiply(body, device=device, plane_dim=plane_dim) == factor * A @ B).all()


def test_a_stage_prefetches_through_its_views_function():
    @rt.kernel(plane_dim=1)
    def copy(p, x, out):
        source = tile.view(
            lambda k, n, width=0: x.load((k, n), width) if width else x[k, n],
            *("k", "n"),
            dtype=rt.f32,
            vectors_along="n",
            prefetch=lambda k, n: rt.prefetch(x, (k, n)),
        )
        for step, (stage,) in tile.staged(p, source):
            tile.view(out, "k", "n").at(step).store(stage)

    launcher = copy[Partitioning(Space(k=K, n=N), Levels.leaf(k=4, n=N).walk_every("k"))]
    launcher(B, out := np.zeros_like(B))
    assert (out == B).all() and "llvm.prefetch" in launcher.compile(B, out).source


def test_an_arrays_layout_decides_its_reader():
    x = rt.zeros((3, 32, 64), rt.f16, H100)
    repeated = np.broadcast_to(np.asarray(x[:1].numpy()), x.shape)
    assert primitives.reader_for(x) is primitives.reader_for(x.transpose(0, 2, 1)) is Reader.BULK
    assert (
        primitives.reader_for(x[..., 1:]) is primitives.reader_for(x[:, :, ::2]) is Reader.SWIZZLED
    )
    assert primitives.reader_for(repeated) is Reader.ASYNC
    with pytest.raises(rt.LaunchError, match="two axes"):
        primitives.reader_for(x[0, 0])
