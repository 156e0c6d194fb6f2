"""The GPU suite's own logic, at tiny sizes on the CPU. Its figures mean nothing here."""

import pytest

from rooftile.bench import gpu
from rooftile.bench.gpu import measuring, products
from rooftile.bench.suite import Request

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    for name, value in {
        "DEVICE": "cpu",
        "STREAM_BYTES": 1 << 15,
        "LAUNCHES": 2,
        "BATCH": 1,
    }.items():
        monkeypatch.setattr(measuring, name, value)
    sizes = {"MATMUL_SIZES": (32,), "NARROW_SIZE": 128, "ATTENTION": (1, 2, 32, 16), "IMAGES": 1}
    sizes["_RESNET_50"] = (8, 8, 6, 1, 1), (8, 8, 6, 1, 2)
    for name, value in sizes.items():
        monkeypatch.setattr(products, name, value)
    for module in (measuring, products):
        monkeypatch.setattr(module, "torch_for_cuda", lambda: torch)
    monkeypatch.setattr(measuring, "triton_kernels", lambda: None)


def rows_of(only):
    return [row for table in gpu.run(Request(only)) for row in table.rows]


@pytest.mark.parametrize(
    ("only", "keys"),
    [
        ("host: launch, three", {"rooftile_us", "target_us"}),
        ("host: graph", {"rooftile_us"}),
        ("tensors: softmax", {"torch_us", "over_torch"}),
        ("swiglu, bf16", {"copy_gbs", "over_copy"}),
        ("rms_norm", {"over_copy", "over_torch"}),
        ("32^3", {"rooftile_tflops", "over_torch"}),
        ("fp8", {"peer", "over_torch"}),
        ("attention: whole", {"peer", "over_torch"}),
    ],
)
def test_a_case_is_right_and_has_its_figures(only, keys):
    (row,) = rows_of(only)
    assert only in row["case"] and keys <= row.keys(), row


def test_convolutions_end_with_their_geometric_mean():
    first, second, mean = (row["over_torch"][0] for row in rows_of("conv"))
    assert mean == pytest.approx((first * second) ** 0.5)


def test_bandwidths_count_three_arrays_for_a_kernel_and_two_for_a_copy(monkeypatch):
    monkeypatch.setattr(measuring, "device_seconds", lambda call: 1e-9)
    (row,) = rows_of("f32 misaligned")
    assert (row["rooftile_gbs"], row["copy_gbs"]) == pytest.approx((3 << 15, 2 << 15))
    assert row["over_copy"].median == pytest.approx(1.5)


def test_a_product_with_one_element_unwritten_is_not_timed(monkeypatch):
    def careless(a, b, out):
        out.view(-1)[1:] = (a @ b).view(-1)[1:]

    monkeypatch.setattr(products.ops, "matmul", careless)
    (row,) = rows_of("32^3")
    assert "is wrong at 1 elements" in row["failure"] and "rooftile_tflops" not in row
