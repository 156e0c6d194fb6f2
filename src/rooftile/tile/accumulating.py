"""`tile.accumulator`: sums on a device's plain arithmetic, or on its matrix instructions."""

from __future__ import annotations

from typing import Any, cast

from rooftile.errors import CompileError
from rooftile.language.core.values import as_dtype
from rooftile.tile.kernel.accumulators import Accumulator, plain_accumulator
from rooftile.tile.kernel.sharing import spans_cubes
from rooftile.tile.kernel.views import View


def accumulator(
    like: View, dtype: Any, *, matrix: str | None = None, zeroed: bool = True
) -> Accumulator:
    """Zeros of `dtype`, with the axes and region of `like`. Fillers own none of them.

    With `matrix`, such as "bf16", its products run on the device's matrix instructions. With
    `zeroed=False`, each part must be stored before it is read or added to.
    """
    if not isinstance(like, View):
        raise CompileError(f"an accumulator is made like a view .at(region), not {like!r}")
    element = as_dtype(dtype)
    if any(map(spans_cubes, like._bound._below)):
        raise CompileError("an accumulator lies within one cube. Make it inside `for cube in p`")
    if matrix is None:
        return plain_accumulator(like, element, zeroed)
    from rooftile.tile.primitives import fragments

    return cast(Accumulator, fragments.accumulator(like, element, matrix))
