"""Lists read and make torch's CUDA tensors in native code. These need the stand-in."""

import numpy as np
import pytest

import rooftile as rt
from rooftile import ops
from rooftile.runtime.observe import counters
from tests.backends.cuda.batch_cases import functions_run_by
from tests.backends.cuda.list_cases import affine

torch = pytest.importorskip("torch")


@pytest.fixture
def cuda():
    from tests.backends.cuda.stand_in import cuda_tensors

    yield cuda_tensors
    cuda_tensors.Current.stream = 0


def filled(cuda, shape, device="cuda:0"):
    tensor = torch.empty(shape, device=device)
    cuda.host_view(tensor).flat = np.arange(tensor.numel()) % 7
    return tensor


@pytest.mark.parametrize(
    "part", [np.s_[:, :], np.s_[:1, :8], np.s_[:, 1:], np.s_[::2, ::3], np.s_[2:3, 4:5]], ids=str
)
def test_the_interpreter_reads_a_tensor_as_python_does(cuda, part):
    whole = filled(cuda, (6, 16))
    values = cuda.host_view(whole)[part]
    x, out = cuda.over(values), torch.empty(values.shape, device="cuda:0")
    affine.over(values.shape)(x, 2.0, 1.0, out)
    cuda.host_view(out)[...], recorded = 0, counters["recorded"]
    run = functions_run_by(lambda: affine.over(values.shape)(x, 2.0, 1.0, out))
    assert counters["recorded"] == recorded and not run
    assert (cuda.host_view(out) == 2 * values + 1).all() and out._version == 2


def test_an_ops_result_is_a_tensor_on_its_arguments_gpu(cuda):
    want = ops.gelu(np.arange(40, dtype="f4") % 7)
    for device in ("cuda:0", "cuda:1", "cpu") * 3:
        result = ops.gelu(filled(cuda, (40,), device))
        assert result.device == torch.device(device)
        np.testing.assert_allclose(cuda.host_view(result), want, rtol=1e-6)


def test_a_graph_on_tensors_goes_on_torchs_stream(cuda, stand_in):
    graph, x = rt.graph(lambda x: ops.gelu(ops.gelu(x))), filled(cuda, (40,))
    want = ops.gelu(ops.gelu(cuda.host_view(x).copy()))
    for cuda.Current.stream in (0, 0, stream := stand_in.new_handle(), stream):
        stand_in.finish()
        np.testing.assert_allclose(cuda.host_view(graph(x)), want, rtol=1e-6)
        assert stand_in.launches[-1][0] == cuda.Current.stream


def test_a_tensor_that_needs_a_gradient_is_not_served_by_a_warm_launch(cuda):
    x = filled(cuda, (8,))
    for _ in range(2):
        affine.over(8)(x, 2.0, 1.0, x)
    with pytest.raises(rt.LaunchError, match="a leaf that requires grad"):
        affine.over(8)(x, 2.0, 1.0, x.detach().requires_grad_())
