"""Subgroups as planes. The software driver can be told how many lanes they have."""

import numpy as np
import pytest

import rooftile as rt
from tests.backends.wgpu.variants import limited, needs_software_driver, python


@pytest.fixture
def lanes(gpu):
    if "plane_ops" not in gpu.properties.features:
        pytest.skip("this adapter has no subgroups")
    return gpu.properties.plane_dim


@rt.kernel
def cooperate(x: rt.Tensor, out: rt.Tensor):
    i = rt.unit_pos()
    board = rt.shared(rt.cube_dim(), x.dtype)
    out[0, i] = rt.plane_sum(x[i])
    out[1, i] = rt.plane_max(x[i])
    out[2, i] = rt.plane_inclusive_sum(x[i])
    out[3, i] = rt.plane_shuffle_xor(x[i], 1)
    if rt.lane() % 2:
        out[4, i] = rt.plane_sum(x[i])
    if rt.plane_pos() == 1:
        board[i] = x[i]
        rt.sync_plane()
        out[5, i] = board[i ^ (rt.plane_dim() - 1)]


@pytest.mark.parametrize("dtype", [np.int8, np.float32])
def test_a_plane_is_a_subgroup(lanes, dtype):
    x = np.random.default_rng(0).integers(-99, 99, (3, lanes)).astype(dtype)
    want = np.zeros((6, 3, lanes), dtype)
    want[0] = x.sum(1, dtype, keepdims=True)
    want[1] = x.max(1, keepdims=True)
    want[2] = x.cumsum(1, dtype)
    want[3] = x[:, np.arange(lanes) ^ 1]
    want[4, :, 1::2] = x[:, 1::2].sum(1, dtype, keepdims=True)
    want[5, 1] = x[1, ::-1]
    out = rt.zeros((6, x.size), dtype)
    cooperate[1, x.size](rt.asarray(x.ravel()), out)
    assert np.array_equal(out.numpy().reshape(want.shape), want)


def test_planes_of_another_size_than_the_probe_saw_stop_the_kernel(lanes):
    @rt.kernel
    def count(out):
        out[rt.unit_pos()] = rt.plane_sum(rt.i32(1))

    device = limited(subgroup_size=lanes // 2)
    count[1, 64](out := rt.zeros(64, rt.i32, device))
    with pytest.raises(rt.DeviceError, match="planes of another size"):
        device.synchronize()
    assert not out.numpy().any()


@rt.kernel
def round_up(x: rt.Tensor):
    """The driver rounds in another way when a subgroup is wider than the CPU's vectors."""
    x[0], x[1] = rt.ceil(x[0]), rt.rint(x[1])


@pytest.mark.parametrize("size", [4, 16])
@pytest.mark.long
def test_other_subgroup_sizes(size):
    needs_software_driver()
    code = f"""if True:
        import numpy as np, rooftile as rt
        from rooftile import ops
        from tests.backends.wgpu.test_planes import round_up, test_a_plane_is_a_subgroup
        assert rt.device().properties.plane_dim == {size}
        test_a_plane_is_a_subgroup({size}, np.float32)
        round_up.over(1)(ties := rt.asarray(np.float32([-0.5, 2.5])))
        assert ties.numpy().tobytes() == np.float32([-0.0, 2]).tobytes()
        a = np.arange(19 * 21, dtype=np.float32).reshape(19, 21) % 7
        x = rt.asarray(a)
        assert np.array_equal(ops.matmul(x, x.T).numpy(), a @ a.T)
    """
    python(
        *("-c", code),
        LP_NATIVE_VECTOR_WIDTH=str(32 * size),
        MESA_SHADER_CACHE_DISABLE="true",
        ROOFTILE_DEVICE="wgpu:0",
        ROOFTILE_TUNE_EFFORT="off",
    )


def test_planes_go_on_past_their_barrier_when_others_have_ended(lanes):
    @rt.kernel
    def count(out: rt.Tensor, planes: int):
        if rt.plane_pos() < planes:
            for _ in range(5):
                rt.sync_plane()
                out[rt.unit_pos()] += 1

    out = rt.zeros(4 * lanes)
    count[1, 4 * lanes](out, 3)
    assert out.numpy().tolist() == [5] * 3 * lanes + [0] * lanes
