"""A row must fall on the key of the call that a user would write for it."""

from unittest import mock

import numpy as np
import pytest

from rooftile import ops
from rooftile.fleet.catalogue import OPS
from rooftile.fleet.problem_file import read_problems
from rooftile.tune.search.choice import Chooser


def ones(*shape, dtype="f4"):
    return np.ones(shape, dtype)


ROWS = {
    "matmul,i8,5x9x17,batch=2,transpose_a=yes,bias=yes": lambda: ops.matmul(
        ones(2, 17, 5, dtype="i1").mT, ones(2, 17, 9, dtype="i1"), bias=ones(9, dtype="i1")
    ),
    "attention,f16,4x5x9x16,batch=3,kv_heads=2,causal=yes": lambda: ops.attention(
        ones(3, 4, 5, 16, dtype="f2"), *ones(2, 3, 2, 9, 16, dtype="f2"), causal=True
    ),
    "conv,f32,4x9x17x8x3,batch=2,stride=2,padding=1,bias=yes,channels_last=yes": lambda: ops.conv(
        ones(2, 9, 17, 4).transpose(0, 3, 1, 2), ones(8, 4, 3, 3), ones(8), stride=2, padding=1
    ),
    "conv,f32,4x9x17x4x3,padding=0,groups=4": lambda: ops.conv(
        ones(4, 9, 17), ones(4, 1, 3, 3), groups=4
    ),
    "layer_norm,f32,6x33": lambda: ops.layer_norm(ones(2, 3, 33), ones(33), ones(33)),
    "rms_norm,f32,6x33": lambda: ops.rms_norm(ones(6, 33), ones(33)),
    "gelu,f32,6x33,tanh=yes": lambda: ops.gelu(ones(6, 33), "tanh"),
    "topk,f32,6x33x4": lambda: ops.topk(ones(6, 33), 4),
}
for name in OPS.keys() - {row.partition(",")[0] for row in ROWS}:
    ROWS[f"{name},f32,6x33"] = lambda name=name: getattr(ops, name)(ones(6, 33), axis=1)


class Reached(Exception):
    pass


def key_of(call):
    def stop(chooser):
        raise Reached(chooser._definition.group, chooser._key.text)

    with mock.patch.object(Chooser, "choose", stop), pytest.raises(Reached) as reached:
        call()
    return reached.value.args


@pytest.mark.usefixtures("empty_store")
@pytest.mark.parametrize("row", sorted(ROWS))
def test_a_row_has_the_key_of_its_call(row, tmp_path):
    op, dtype, sizes, *rest = row.split(",")
    cells = {"op": op, "dtype": dtype, "sizes": sizes} | dict(cell.split("=") for cell in rest)
    (path := tmp_path / "row.csv").write_text(f"{','.join(cells)}\n{','.join(cells.values())}")
    (problem,) = read_problems(path)
    assert key_of(problem.run) == key_of(ROWS[row])
