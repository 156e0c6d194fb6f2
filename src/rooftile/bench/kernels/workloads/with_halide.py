"""The workloads that Halide can express. It has no loop whose length depends on the data, and no
counter that hands out slots."""
# mypy: ignore-errors

from functools import partial

import halide as hl

from rooftile.bench.kernels.with_halide import pipeline, x, y, z

two_outputs = partial(pipeline, outputs=2)


@pipeline
def blur(image, out):
    clamped = hl.BoundaryConditions.repeat_edge(image)
    near = [hl.u16(clamped[x, y + dx, z + dy]) for dy in (-1, 0, 1) for dx in (-1, 0, 1)]
    out[x, y, z] = hl.u8(sum(near[1:], near[0]) / 9)


@pipeline
def particles(place, velocity, mass, grid):
    def node_and_share(axis, step):
        first = hl.i32(place[axis, r.w] - 0.5)
        u = place[axis, r.w] - first
        gaps = 1.5 - u, u - 1, u - 0.5
        shares = [0.5 * gaps[0] * gaps[0], 0.75 - gaps[1] * gaps[1], 0.5 * gaps[2] * gaps[2]]
        return hl.clamp(first + step, 0, 127), hl.mux(step, shares)

    r = hl.RDom([(0, 3), (0, 3), (0, 3), (0, mass.width())])
    (left, across), (top, down) = node_and_share(0, r.z), node_and_share(1, r.y)
    carried = hl.mux(r.x, [velocity[0, r.w], velocity[1, r.w], hl.f32(1)])
    grid[x, y, z] = hl.f32(0)
    grid[r.x, top, left] += across * down * mass[r.w] * carried


def _squared_distances(a, b):
    squared, d = hl.Func(), hl.RDom([(0, a.width())])
    gap = a[d.x, y] - b[d.x, x]
    squared[x, y] = hl.f32(0)
    squared[x, y] += gap * gap
    return squared


@pipeline
def kmeans_assign(points, centres, labels):
    k = hl.RDom([(0, centres.height())])
    labels[y] = hl.argmin(_squared_distances(points, centres)[k.x, y])[0]


@two_outputs
def kmeans_update(points, labels, sums, counts):
    r, i = hl.RDom([(0, points.height())]), hl.RDom([(0, points.height())])
    sums[x, y], counts[x] = hl.f32(0), 0
    sums[x, hl.clamp(labels[r.x], 0, 15)] += points[x, r.x]
    counts[hl.clamp(labels[i.x], 0, 15)] += 1


@pipeline
def _wave(before, now, courant, after):
    here = now[x + 1, y + 1]
    around = now[x + 1, y] + now[x + 1, y + 2] + now[x, y + 1] + now[x + 2, y + 1]
    after[x, y] = 2 * here - before[x + 1, y + 1] + courant * (around - 4 * here)


def wave(start, steps, out):
    before, now, after = start.copy(), start.copy(), start.copy()
    for _ in range(steps):
        _wave(before, now, 0.25, after[1:-1, 1:-1])
        before, now, after = now, after, before
    out[:] = now


@two_outputs
def _fft_pass(re, im, cos, sin, out_re, out_im):
    odd_re = cos[x] * re[2 * x + 1, z] - sin[x] * im[2 * x + 1, z]
    odd_im = cos[x] * im[2 * x + 1, z] + sin[x] * re[2 * x + 1, z]
    out_re[x, y, z] = re[2 * x, z] + hl.select(y == 0, odd_re, -odd_re)
    out_im[x, y, z] = im[2 * x, z] + hl.select(y == 0, odd_im, -odd_im)


def fft_pass(re, im, cos, sin, *outputs):
    _fft_pass(re, im, cos, sin, *(out.reshape(len(out), 2, -1) for out in outputs))


@pipeline
def _rope(xs, cos, sin, out):
    token = hl.Var()
    a, b = xs[2 * y, z, token], xs[2 * y + 1, z, token]
    turned = [a * cos[y, token] - b * sin[y, token], a * sin[y, token] + b * cos[y, token]]
    out[x, y, z, token] = hl.mux(x, turned)


def rope(xs, cos, sin, out):
    _rope(xs, cos, sin, out.reshape(*out.shape[:2], -1, 2))


@pipeline
def lattice(f, dy, dx, out):
    across, down = hl.clamp(dx[z], -1, 1), hl.clamp(dy[z], -1, 1)
    out[x, y, z] = hl.BoundaryConditions.repeat_image(f)[x - across, y - down, z]


@pipeline
def distances(a, b, out):
    out[x, y] = hl.sqrt(_squared_distances(a, b)[x, y])


@pipeline
def demosaic(raw, gains, out):
    def at(dy, dx):
        return hl.i32(raw[2 * y + dx, 2 * z + dy])

    colour = hl.mux(x, [at(0, 0), (at(0, 1) + at(1, 0)) / 2, at(1, 1)])
    out[x, y, z] = hl.u8(hl.min(colour * gains[x] / 256, 255))


@pipeline
def skinning(rest, ids, weights, bones, out):
    def moved(k):
        bone = hl.clamp(ids[k, y], 0, bones.channels() - 1)
        return sum((bones[c, x, bone] * rest[c, y] for c in range(3)), bones[3, x, bone])

    terms = [weights[k, y] * moved(k) for k in range(4)]
    out[x, y] = sum(terms[1:], terms[0])


@pipeline
def drawdown(prices, out):
    peak, day = hl.Func(), hl.RDom([(1, prices.width() - 1)])
    peak[x, y] = prices[x, y]
    peak[day.x, y] = hl.max(peak[day.x - 1, y], peak[day.x, y])
    out[x, y] = 1 - prices[x, y] / peak[x, y]


@pipeline
def gray_scott(state, out):
    s = hl.BoundaryConditions.repeat_image(state)
    u, v = state[0, y, z], state[1, y, z]
    spread = s[x, y, z - 1] + s[x, y, z + 1] + s[x, y - 1, z] + s[x, y + 1, z] - 4 * state[x, y, z]
    new_u = u + hl.f32(0.16) * spread - u * v * v + hl.f32(0.035) * (1 - u)
    out[x, y, z] = hl.mux(x, [new_u, v + hl.f32(0.08) * spread + u * v * v - hl.f32(0.1) * v])


@pipeline
def density(points, weights, grid):
    i = hl.RDom([(0, weights.width())])
    across, down = points[0, i.x], points[1, i.x]
    i.where((across >= 0) & (across < 1) & (down >= 0) & (down < 1))
    grid[x, y] = hl.f32(0)
    grid[tuple(hl.clamp(hl.i32(at * 200), 0, 199) for at in (across, down))] += weights[i.x]
