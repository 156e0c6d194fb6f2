"""The GPU suite's own logic, at tiny sizes on the CPU. Its figures mean nothing here."""

import pytest

import rooftile as rt
from rooftile.bench import gpu
from rooftile.bench.suite import Request

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    sizes = {"MATMUL_SIZES": (32,), "STREAM_BYTES": 1 << 15, "LAUNCHES": 2, "_BATCH": 1}
    for name, value in {"DEVICE": "cpu", "_peers": lambda: (torch, None), **sizes}.items():
        monkeypatch.setattr(gpu, name, value)
    with rt.settings(tune_effort="off"):
        yield


@pytest.mark.parametrize("only", ["launch", "bf16 rows", "f32 misaligned", "swiglu, bf16", "32^3"])
def test_a_case_fills_every_column_but_those_of_a_missing_peer(only):
    (table,) = (table for table in gpu.run(Request(only)) if table.rows)
    (row,) = table.rows
    assert only in row["case"]
    for column in table.columns:
        assert "Triton" in column.heading or column.form.format_map(row)


def test_bandwidths_count_three_arrays_for_a_kernel_and_two_for_a_copy(monkeypatch):
    monkeypatch.setattr(gpu, "_device_seconds", lambda call: 1e-9)
    (row,) = gpu.run(Request("f32 misaligned"))[1].rows
    assert (row["rooftile_gbs"], row["copy_gbs"]) == pytest.approx((3 << 15, 2 << 15))
    assert row["over_copy"].median == pytest.approx(1.5)


def test_a_product_with_one_element_unwritten_is_not_timed(monkeypatch):
    def careless(a, b, out):
        out.view(-1)[1:] = (a @ b).view(-1)[1:]

    monkeypatch.setattr(gpu.ops, "matmul", careless)
    with pytest.raises(rt.Error, match=r"rooftile's result .* is wrong"):
        gpu.run(Request("matmul"))
