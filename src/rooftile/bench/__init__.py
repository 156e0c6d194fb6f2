"""Benchmarks beside the peers. A suite is a module with `run(request) -> list[Table]`."""

SUITES = {
    "matmul": "ops.matmul beside the faster of NumPy and torch, and what a first call costs",
    "kernels": "plain kernels beside Numba, Taichi, Warp and Halide, and what a launch costs",
    "tuning": "the time that balanced tuning takes beside full tuning, and its winners' speed",
}
