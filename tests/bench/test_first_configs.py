from unittest import mock

from rooftile.bench.startup import first_configs
from rooftile.bench.suite import Request


def test_the_shapes_depend_on_the_seed_alone():
    for op in first_configs.DRAWS:
        names = [[c.name for c in first_configs.random_calls(op, 30, seed)] for seed in (0, 0, 1)]
        assert names[0] == names[1] != names[2] and len(set(names[0])) == 30


def test_each_shape_has_a_row_and_each_op_a_summary():
    with mock.patch.object(first_configs, "_MOST_FLOPS", 2e6):
        shapes, ops = first_configs.tables(Request(only="of matmul"), count=1)
    (shape,), (summary,) = shapes.rows, ops.rows
    assert shape["least"] <= shape["speed"] == summary["least"] <= shape["greatest"]
    assert (summary["op"], summary["first_won"]) == ("matmul", shape["winner"] == "")
