"""Runs a kernel's source as plain CPython on NumPy scalars, once per unit. Imports no Rooftile."""

import math
from functools import partial
from types import SimpleNamespace

import numpy as np

NUMPY_TYPES = {
    f"{kind}{bits}": np.dtype(f"{kind}{bits // 8}").type
    for kind in "iuf"
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("f", 8)
}


def cast(to, value):
    """Ints wrap. Floats saturate to ints, with NaN to 0."""
    if not issubclass(to, np.integer):
        return to(value)
    least, greatest = int(np.iinfo(to).min), int(np.iinfo(to).max)
    if isinstance(value, float | np.floating):
        return to(0 if math.isnan(value) else int(min(max(float(value), least), greatest)))
    return to((int(value) - least) % (greatest - least + 1) + least)


class Tensor:
    def __init__(self, array):
        self.array = array

    def __len__(self):
        return len(self.array)

    def __getitem__(self, index):
        return self.array[index]

    def __setitem__(self, index, value):
        self.array[index] = cast(self.array.dtype.type, value)


def run(case):
    """The case's arguments, after its kernel has run."""
    unit = 0
    rt = SimpleNamespace(
        Tensor=Tensor,
        kernel=lambda function: function,
        function=lambda function: function,
        unroll=lambda steps: steps,
        position=lambda: divmod(unit, case.over[1]) if isinstance(case.over, tuple) else unit,
        cube_pos=lambda: unit // case.cube_dim,
        unit_pos=lambda: unit % case.cube_dim,
        cube_dim=lambda: case.cube_dim,
        where=lambda condition, yes, no: yes if condition else no,
        **{name: partial(cast, numpy_type) for name, numpy_type in NUMPY_TYPES.items()},
        **{
            name: getattr(np, name)
            for name in ("minimum", "maximum", "sqrt", "floor", "ceil", "trunc", "rint")
        },
    )
    namespace = {"rt": rt}
    exec(case.source, namespace)
    arguments = case.arguments()
    wrapped = {k: Tensor(v) if isinstance(v, np.ndarray) else v for k, v in arguments.items()}
    with np.errstate(all="ignore"):
        for unit in range(case.size if case.over else case.cubes * case.cube_dim):  # noqa: B007
            namespace["kernel"](**wrapped)
    return arguments
