"""The kernel that reduces a formula's results along lines, and never stores them."""

from __future__ import annotations

from typing import Any

import rooftile as rt
from rooftile import tile
from rooftile.ops._arguments import as_strided, dtype_of, scratch
from rooftile.ops._tiling import batch_of, configs, partitioning, side_by_side
from rooftile.tile import Partitioning
from rooftile.torch.compiler.kernels.formulas import ElementFormula, Operation

_ALONG, _ACROSS = [(1, 8192)], [(32, 512)]  # a CPU's tiles


@rt.kernel(checked=False)
def reduce_formula(
    p: Partitioning,
    parts: rt.Tensor,
    operands: Any,
    names: rt.Const[tuple[str, ...]],
    formula: rt.Const[ElementFormula],
    how: rt.Const[str],
) -> None:
    """A cube reduces one tile. `parts` has a place for each tile of each line."""
    for cube in p:
        batch = batch_of(parts, cube)
        first, *others = [
            tile.view(x[batch], *own).at(cube).load() if own else x[batch]
            for x, own in zip(operands, names, strict=True)
        ]
        terms = first.map(formula, *others)
        total = (
            terms.sum("n") if how == "sum" else terms.max("n") if how == "max" else terms.min("n")
        )
        chunk = cube.origin("n") // cube.shape("n")["n"]
        tile.view(parts[batch][:, chunk], "m").at(cube).store(total, combine="separate")


def reduce_lines(
    out: Any, operands: tuple[Any, ...], names: tuple[str, ...], formula: ElementFormula, how: str
) -> None:
    """The operands have batch axes, and then those of "mn" that `names` gives. The first has both.

    `out` has all but "n". Long lines take several passes and no atomics, so every run rounds alike.
    """
    lead = operands[0]
    config = configs(lead, _ALONG, _ACROSS, per_unit=256)[0]
    launch = reduce_formula[partitioning(lead, **config)]
    if lead.shape[-1] <= config["n"]:
        launch(as_strided(out, (*out.shape, 1), (*out.strides, 0)), operands, names, formula, how)
        return
    shape = (*out.shape, rt.cdiv(lead.shape[-1], config["n"]))
    parts = scratch(out, shape, out.dtype, side_by_side(lead))
    launch(parts, operands, names, formula, how)
    reduce_lines(
        out, (parts,), ("mn",), ElementFormula((Operation("input", dtype_of(out), (), 0),)), how
    )
