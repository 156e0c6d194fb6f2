"""Benchmarks beside the peers. A suite is a module with `run(request) -> list[Table]`."""

SUITES = {
    "matmul": "ops.matmul beside the faster of NumPy and torch",
    "kernels": "plain kernels beside Numba, Taichi, Warp and Halide, and what a launch costs",
    "gradients": "simulations forward and backward, beside adjoints by hand, Warp and JAX",
    "ops": "reductions, norms, attention and convolution beside torch, and GPT-2",
    "fourier": "the Fourier transforms beside SciPy and torch",
    "llama": "narrow weights: products beside NumPy, and a language model beside llama.cpp",
    "models": "whole models under torch.compile, beside eager torch, Inductor and ONNX Runtime",
    "tiles": "the tile tutorials' kernels beside torch, and how long they take to compile",
    "sorting": "sort, argsort and a large topk beside NumPy and torch",
    "calls": "what a call costs: tiny ops and launches, turns with torch, and changing sizes",
    "startup": "the wait for a first answer, and what tuning costs a running program",
    "gpu": "an NVIDIA GPU: products beside cuBLAS and cuDNN, streams beside a copy, and the host",
    "webgpu": "ops.matmul and a launch on WebGPU, beside raw WGSL on the same adapter",
    "tuning": "the time that balanced tuning takes beside full tuning, and its winners' speed",
}
