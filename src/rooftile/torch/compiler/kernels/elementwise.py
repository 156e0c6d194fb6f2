"""The kernel of every element-wise chain, copy, fill and gather."""

from __future__ import annotations

from typing import Any

import rooftile as rt
from rooftile.torch.compiler.kernels.formulas import ElementFormula

Axes = tuple[tuple[int, ...], ...]  # for each operand, those of the launch that it varies along


def _element(operand: Any, index: tuple[Any, ...]) -> Any:
    if isinstance(operand, tuple):  # a count: its start, and then its steps
        return sum(step * at for step, at in zip(operand[1:], index, strict=True)) + operand[0]
    return operand[index]


def elementwise(
    target: rt.Tensor, operands: Any, axes: rt.Const[Axes], formula: rt.Const[ElementFormula]
) -> None:
    place = rt.position()
    pairs = zip(operands, axes, strict=True)
    target[place] = formula(*[_element(x, tuple([place[a] for a in own])) for x, own in pairs])


# By whether data gives an index. All others come from the graph's shapes.
ELEMENTWISE = {checked: rt.kernel(checked=checked)(elementwise) for checked in (False, True)}


@rt.kernel
def _add_rows(rows: rt.Tensor, ids: rt.Tensor, skipped: int, out: rt.Tensor) -> None:
    column = rt.position()
    for row in range(len(out)):
        out[row, column] = 0
    for row in range(len(rows)):
        if ids[row] != skipped:
            out[ids[row], column] += rows[row, column]


def sum_rows_by_id(rows: Any, ids: Any, *, skipped: int, out: Any) -> None:
    """An embedding's gradient. A unit has a column to itself, so the order of a sum is fixed."""
    _add_rows.over(out.shape[1])(rows, ids, skipped, out)
