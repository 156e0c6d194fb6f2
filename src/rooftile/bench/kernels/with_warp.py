"""The cases in Warp, whose floats are f32, and which takes NumPy arrays in place on the CPU."""
# mypy: ignore-errors

import warp as wp

Line = wp.array(dtype=float)
Grid = wp.array2d(dtype=float)
Points = wp.array(dtype=wp.vec3)


def start(threads):
    """Warp has no setting for its threads."""
    wp.config.log_level = wp.LOG_WARNING
    wp.init()


def over(shape):
    """Make a kernel, launched over what `shape` gives for its arguments."""

    def decorate(body):
        kernel = wp.kernel(body, enable_backward=False)
        return lambda *args: wp.launch(kernel, shape(*args), inputs=args, device="cpu")

    return decorate


over_output = over(lambda *args: args[-1].shape)
over_rows = over(lambda *args: len(args[0]))


@over_output
def saxpy(a: float, x: Line, y: Line):
    i = wp.tid()
    y[i] = a * x[i] + y[i]


@over_output
def gelu(x: Line, out: Line):
    i = wp.tid()
    v = x[i]
    out[i] = 0.5 * v * (1.0 + wp.tanh(0.7978845608 * (v + 0.044715 * v * v * v)))


@wp.func
def _normal_cdf(d: float):
    k = 1.0 / (1.0 + 0.2316419 * wp.abs(d))
    series = 0.31938153 + k * (
        -0.356563782 + k * (1.781477937 + k * (-1.821255978 + k * 1.330274429))
    )
    tail = 0.3989422804 * wp.exp(-0.5 * d * d) * k * series
    if d > 0.0:
        return 1.0 - tail
    return tail


@over_output
def black_scholes(
    rate: float, volatility: float, price: Line, strike: Line, years: Line, out: Line
):
    i = wp.tid()
    s, x, t = price[i], strike[i], years[i]
    spread = volatility * wp.sqrt(t)
    d = (wp.log(s / x) + rate * t) / spread + 0.5 * spread
    out[i] = s * _normal_cdf(d) - x * wp.exp(-rate * t) * _normal_cdf(d - spread)


@over_output
def mandelbrot(pitch: float, limit: int, out: wp.array2d(dtype=int)):
    row, col = wp.tid()
    c = wp.vec2(float(col) * pitch - 2.0, float(row) * pitch - 1.5)
    z = wp.vec2()
    steps = wp.int32(0)
    while steps < limit and wp.length_sq(z) <= 4.0:
        z = wp.vec2(z[0] * z[0] - z[1] * z[1], 2.0 * z[0] * z[1]) + c
        steps += 1
    out[row, col] = steps


@over(lambda x, out: (x.shape[0] - 2, x.shape[1] - 2))
def stencil(x: Grid, out: Grid):
    row, col = wp.tid()
    i, j = row + 1, col + 1
    out[i, j] = 0.2 * (x[i, j] + x[i - 1, j] + x[i + 1, j] + x[i, j - 1] + x[i, j + 1])


@over_rows
def n_body(mass: Line, place: Points, out: Points):
    i = wp.tid()
    total = wp.vec3()
    for j in range(mass.shape[0]):
        gap = place[j] - place[i]
        squared = wp.length_sq(gap) + 0.01
        total += mass[j] / (squared * wp.sqrt(squared)) * gap
    out[i] = total


@over_rows
def histogram(x: Line, bins: wp.array(dtype=int)):
    wp.atomic_add(bins, int(x[wp.tid()] * 256.0), 1)


@over_output
def transpose(x: Grid, out: Grid):
    row, col = wp.tid()
    out[row, col] = x[col, row]


@over_rows
def softmax(x: Grid, out: Grid):
    row = wp.tid()
    peak = x[row, 0]
    total = wp.float32(0.0)
    for col in range(x.shape[1]):
        peak = wp.max(peak, x[row, col])
    for col in range(x.shape[1]):
        term = wp.exp(x[row, col] - peak)
        out[row, col] = term
        total += term
    for col in range(x.shape[1]):
        out[row, col] = out[row, col] / total
