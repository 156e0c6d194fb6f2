"""The element-wise cases, as a user writes them: with their checks on."""
# mypy: ignore-errors

import rooftile as rt


@rt.kernel
def add(x: rt.Tensor, y: rt.Tensor, out: rt.Tensor):
    at = rt.position()
    out[at] = x[at] + y[at]


@rt.kernel
def swiglu(gate: rt.Tensor, up: rt.Tensor, out: rt.Tensor):
    at = rt.position()
    v = rt.f32(gate[at])
    out[at] = v / (1 + rt.exp(-v)) * up[at]


add_unchecked = rt.kernel(checked=False)(add.__wrapped__)
