"""The driver layer, against the stand-in. Torch and CuPy are played by the little that we call."""

import ctypes
import gc
import os
import sys
import threading
from contextlib import nullcontext
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

import rooftile as rt
from rooftile import ops
from rooftile.backends import cuda
from rooftile.backends.cuda import emitter, launch, report_layout
from rooftile.backends.cuda.driver import Driver
from rooftile.runtime import dlpack, tensors
from rooftile.runtime.observe import counters
from rooftile.runtime.operands import to_operand
from rooftile.runtime.overlap import overlap
from tests.backends.cuda.stand_in.driver import FIRST_CONTEXT


@rt.kernel
def double(x, out):
    out[rt.position()] = 2 * x[rt.position()]


def counting(n, device="cuda:0"):
    return rt.asarray(np.arange(n, dtype="f4"), device)


class Foreign:
    """Another library's f32 vector, which starts `skip` elements into its allocation."""

    __slots__ = ("__dict__", "address", "base", "room", "shape", "stand_in", "values")

    def __init__(self, stand_in, n, skip=0):
        self.stand_in, self.base, self.shape = stand_in, stand_in.new_block(4 * (n + skip)), (n,)
        self.values = np.frombuffer(stand_in.blocks[self.base].memory, "f4")[skip:]
        self.address, self.room = self.base + 4 * skip, 4 * (n + skip)

    def __dlpack_device__(self):
        return dlpack.CUDA, 0

    def __dlpack__(self, stream=None, **options):
        self.told = stream
        return self.values.__dlpack__(**options)


class Tensor(Foreign):
    dtype = type("dtype", (), {"__module__": "torch", "__str__": lambda self: "torch.float32"})()
    layout, device, is_cuda = "strided", "cuda:0", True
    requires_grad = is_nested = is_meta = is_cpu = is_quantized = False

    def is_neg(self):
        return False

    _is_zerotensor = is_conj = is_neg
    is_leaf, grad = True, None

    def detach(self):
        return self

    def element_size(self):
        return 4

    def new_empty(self, n, dtype=None):
        """Where bytes are asked for, floats that take as many will do."""
        return Tensor(self.stand_in, n // 4 if dtype == "uint8" else max(n, 1))

    def set_(self, storage, offset, shape, strides):
        self.base, self.room, self.shape = storage.data_ptr(), storage.nbytes(), shape
        self.address = self.base + 4 * offset
        memory = self.stand_in.blocks[self.base].memory
        self.values = np.frombuffer(memory, "f4", shape[0], 4 * offset)
        return self

    def get_device(self):
        return 0

    def data_ptr(self):
        return self.address

    def stride(self):
        return (1,)

    def is_contiguous(self):
        return True

    @property
    def nbytes(self):
        return self.values.nbytes

    def storage_offset(self):
        return (self.address - self.base) // 4

    def untyped_storage(self):
        return SimpleNamespace(data_ptr=lambda: self.base, nbytes=lambda: self.room)


class CupyArray(Foreign):
    dtype, strides, device = np.dtype("f4"), (4,), nullcontext()

    @property
    def data(self):
        return SimpleNamespace(ptr=self.address)


def never(*_):
    return False


@pytest.fixture
def torch(monkeypatch):
    module = SimpleNamespace(
        Tensor=Tensor, strided="strided", bfloat16=None, uint8="uint8", stream=0
    )
    module.cuda = SimpleNamespace(is_initialized=lambda: True)
    module._C = ModuleType("torch._C")
    module._C._cuda_getCurrentRawStream = lambda index: sys.modules["torch"].stream
    module._C._functorch = SimpleNamespace(is_functorch_wrapped_tensor=never)
    module._C._functorch.is_gradtrackingtensor = never
    module._C._is_tracing = module._C._is_torch_function_mode_enabled = never
    module._C._len_torch_dispatch_stack = module._C._increment_version = never
    module._is_functional_tensor = module.is_inference_mode_enabled = never
    module.is_grad_enabled = lambda: True
    monkeypatch.setitem(tensors.PLAIN, Tensor, module)
    module.autograd = SimpleNamespace(forward_ad=SimpleNamespace(_current_level=-1))
    monkeypatch.setitem(sys.modules, "torch", module)
    return module


@pytest.fixture
def cupy(monkeypatch):
    module = SimpleNamespace(ndarray=CupyArray, stream=0)
    module.cuda = SimpleNamespace(get_current_stream=lambda i: SimpleNamespace(ptr=module.stream))
    monkeypatch.setitem(sys.modules, "cupy", module)
    return module


def test_each_device_has_its_own_properties_and_memory(stand_in):
    assert cuda.find_devices() == ["cuda:0", "cuda:1"]
    rt.synchronize()
    assert not stand_in.active, "listing a GPU must not make a context on it"
    assert rt.device("cuda") is rt.device("cuda:0")
    assert [rt.device(f"cuda:{i}").properties.shared_bytes >> 10 for i in (0, 1)] == [227, 64]
    x = counting(9, "cuda:1")
    double.over(9)(x, x)
    assert rt.asarray(x, "cuda:0").numpy().tolist() == list(range(0, 18, 2))
    with pytest.raises(rt.DeviceError, match="this machine has cuda:0, cuda:1"):
        rt.device("cuda:2")


@pytest.mark.parametrize("other", [np.zeros(3, "f4"), "cuda:1"], ids=["host", "cuda:1"])
def test_arrays_on_two_devices_are_refused_with_the_remedy(other):
    out = counting(3, other) if isinstance(other, str) else other
    with pytest.raises(rt.LaunchError, match=r"x is on cuda:0 and out is on .*rt\.asarray"):
        double.over(3)(counting(3), out)


def test_the_callers_context_stays_current(stand_in, monkeypatch):
    monkeypatch.setattr(stand_in.thread, "contexts", [FIRST_CONTEXT + 1])
    x = counting(5)
    double.over(5)(x, x)
    assert x.numpy()[4] == 8
    assert stand_in.thread.contexts.pop() == FIRST_CONTEXT + 1


def test_a_warm_launch_beside_torch_makes_two_calls(stand_in, torch, monkeypatch):
    monkeypatch.setattr(stand_in.thread, "contexts", [FIRST_CONTEXT])
    x = Tensor(stand_in, 5)
    double.over(5)(x, x)
    before = stand_in.calls.copy()
    double.over(5)(x, x)
    stand_in.thread.contexts.pop()
    assert stand_in.calls - before == {"cuCtxGetCurrent": 1, "cuLaunchKernel": 1}


def test_a_tensor_with_no_memory_is_refused(stand_in, torch):
    x = Tensor(stand_in, 5)
    x.room = 16
    with pytest.raises(rt.LaunchError, match="freed or is too short"):
        double.over(5)(x, x)


def test_threads_launching_one_kernel_keep_their_own_arguments():
    def work(x):
        for _ in range(20):
            double.over(4)(x, x)

    arrays = [counting(4) for _ in range(4)]
    threads = [threading.Thread(target=work, args=(x,)) for x in arrays]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert [x.numpy()[1] for x in arrays] == [2**20] * 4


def test_a_grid_too_long_for_one_axis_takes_two(stand_in, monkeypatch):
    monkeypatch.setattr(launch, "_MOST_CUBES", (3, 4))
    x, twice = counting(9000), rt.kernel(double.__wrapped__)
    for count, cubes in ((9000, (3, 3, 1)), (4000, (2, 2, 1)), (8000, (3, 3, 1))):
        twice.over(count)(x, x)
        assert stand_in.launches[-1][1] == cubes
    assert (x.numpy() == np.repeat([8, 4, 2], [4000, 4000, 1000]) * np.arange(9000)).all()
    with pytest.raises(rt.LaunchError, match="Split the work"):
        twice.over(90_000)(x, x)


@pytest.mark.parametrize("skip", [0, 1])
def test_a_tensor_is_used_in_place_on_torchs_stream(stand_in, torch, skip):
    torch.stream = stand_in.new_handle()
    x = Tensor(stand_in, 40, skip)
    stand_in.enqueue(torch.stream, [x.base], lambda: x.values.fill(3))
    double.over(40)(x, x)
    stand_in.enqueue(torch.stream, [x.base], lambda: None)
    assert stand_in.launches[-1][0] == torch.stream and (x.values == 6).all()
    assert overlap(to_operand(x, "x"), to_operand(x, "x"))


def test_arrays_of_two_libraries_stay_in_order_on_both_streams(stand_in, torch, cupy):
    torch.stream, cupy.stream = stand_in.new_handle(), stand_in.new_handle()
    x, out = Tensor(stand_in, 8), CupyArray(stand_in, 8)
    stand_in.enqueue(torch.stream, [x.base], lambda: x.values.fill(3))
    stand_in.enqueue(cupy.stream, [out.base], lambda: out.values.fill(0))
    double.over(8)(x, out)
    stand_in.enqueue(cupy.stream, [out.base], lambda: None)
    assert (out.values == 6).all()


def test_an_op_gives_cupy_its_own_kind_of_array_and_other_libraries_ours(stand_in, cupy):
    cupy.empty = lambda shape, dtype: CupyArray(stand_in, *shape)
    theirs, unknown = CupyArray(stand_in, 8), Foreign(stand_in, 8)
    theirs.values[:] = unknown.values[:] = 30
    with rt.settings(tune_effort="off"):
        assert ops.gelu(theirs).values.tolist() == ops.gelu(unknown).numpy().tolist() == [30] * 8
        with pytest.raises(rt.LaunchError, match="cuda:0"):
            ops.gelu(theirs, out=np.zeros(8, "f4"))
    rt.synchronize()


def test_our_arrays_follow_the_caller_from_stream_to_stream_until_freed(stand_in, torch):
    x = counting(8)
    address = x._operand.memory.address
    for _ in range(3):
        torch.stream = stand_in.new_handle()
        double.over(8)(x, x)
    torch.stream = 0
    del x
    rt.empty(0, device="cuda:0")
    rt.synchronize()
    assert address not in stand_in.blocks


def test_any_dlpack_producer_is_told_the_stream_and_kept_until_the_work_ends(stand_in):
    x = Foreign(stand_in, 8, skip=3)
    x.values[:] = 2
    users = sys.getrefcount(x.values)
    double.over(8)(x, x)
    gc.collect()
    assert x.told == 1 and (x.values == 4).all()
    assert sys.getrefcount(x.values) > users
    rt.synchronize()
    remaining = sys.getrefcount(x.values)
    assert remaining == users


def test_launches_on_a_dlpack_producer_never_wait_and_let_go_of_what_has_ended(stand_in):
    x = Foreign(stand_in, 8)
    x.values[:] = 1
    double.over(8)(x, x)
    rt.synchronize()
    users, before = sys.getrefcount(x.values), stand_in.calls.copy()
    for _ in range(10):
        double.over(8)(x, x)
    assert not [name for name in stand_in.calls - before if "Synchronize" in name]
    running = sys.getrefcount(x.values)
    stand_in.finish()
    double.over(8)(x, x)
    ended = sys.getrefcount(x.values)
    assert running >= users + 20 and ended <= users + 2 and (x.values == 2**12).all()
    rt.synchronize()
    assert stand_in.calls["cuEventCreate"] == stand_in.calls["cuEventDestroy"]


@pytest.mark.parametrize("warm", [False, True])
def test_two_streams_of_one_capture_stay_in_order(stand_in, torch, cupy, warm):
    @rt.kernel
    def add(x, out):
        out[rt.position()] += x[rt.position()]

    first, second = stand_in.new_handle(), stand_in.new_handle()
    x, total, theirs = counting(4), counting(4), CupyArray(stand_in, 4)
    theirs.values[:] = 100
    for source in (x, theirs) * warm:
        add.over(4)(source, counting(4))
    with stand_in.capturing(first) as graph:
        stand_in.wait_stream(second, first)
        for torch.stream in (first, second, first):
            add.over(4)(x, total)
        cupy.stream = second
        stand_in.enqueue(second, [theirs.base], lambda: theirs.values.fill(10))
        add.over(4)(theirs, total)
        stand_in.enqueue(second, [theirs.base], lambda: theirs.values.fill(0))
        total.__dlpack__(stream=second)
        stand_in.enqueue(second, [total._operand.memory.address], lambda: None)
        stand_in.wait_stream(first, second)
    torch.stream = cupy.stream = 0
    stand_in.replay(graph)
    assert total.numpy().tolist() == [10, 14, 18, 22]


def test_an_exported_array_is_in_order_on_the_consumers_stream_and_outlives_ours(stand_in):
    x = rt.asarray(np.arange(12).reshape(3, 4), "cuda:1", dtype=rt.bf16)[1:, ::2]
    double.over(2)(x[0], x[0])
    stream = stand_in.new_handle()
    assert x.__dlpack_device__() == (2, 1)
    capsule = x.__dlpack__(stream=stream)
    del x
    address = dlpack._capsule_pointer(capsule, b"dltensor")
    data, kind, index, rank, code, bits = np.frombuffer(
        ctypes.string_at(address, 22), "u8,i4,i4,i4,u1,u1"
    )[0].tolist()
    assert (kind, index, rank, code, bits) == (2, 1, 2, 4, 16)
    rt.empty(1, device="cuda:1")
    stand_in.enqueue(stream, [data], lambda: None)
    assert np.frombuffer(ctypes.string_at(data, 6), rt.bf16.dtype).tolist() == [8, 5, 12]
    del capsule
    rt.empty(1, device="cuda:1")


def test_a_capture_records_launches_and_refuses_what_would_end_it(stand_in, torch):
    @rt.kernel
    def add(x, amount, out):
        out[rt.position()] = x[rt.position()] + amount

    x, out = counting(4), counting(4)
    counting(4)  # dropped, and so waiting to be freed
    torch.stream = stand_in.new_handle()
    with stand_in.capturing(torch.stream) as graph:
        assert x.device._capturing
        middle = rt.zeros(4, device="cuda:0")
        add.over(4)(x, 10, middle)
        add.over(4)(middle, 100, out)
        del middle
        for refused in (out.numpy, rt.synchronize, lambda: counting(4)):
            with pytest.raises(rt.DeviceError, match="while a graph is captured"):
                refused()
    torch.stream = 0
    assert out.numpy()[1] == 1
    stand_in.replay(graph)
    assert out.numpy().tolist() == [110, 111, 112, 113]


def test_a_dropped_kernel_is_unloaded_unless_a_graph_may_replay_it(stand_in, torch):
    def launch_and_drop(x, n):
        @rt.kernel
        def add(x):
            x[rt.position()] += 1

        add.over(n)(x)

    gc.collect()
    rt.synchronize()
    x, before = counting(4), stand_in.unloaded
    launch_and_drop(counting(4), 5)
    gc.collect()
    with pytest.raises(IndexError, match="index 4 "):  # its message outlives it
        rt.synchronize()
    assert stand_in.unloaded == before + 1
    torch.stream = stand_in.new_handle()
    launch_and_drop(counting(4), 4)
    with stand_in.capturing(torch.stream) as graph:
        launch_and_drop(x, 4)
    torch.stream = 0
    gc.collect()
    rt.synchronize()
    stand_in.replay(graph)
    assert (x.numpy().tolist(), stand_in.unloaded) == ([1, 2, 3, 4], before + 2)


def test_nothing_tunes_during_a_capture_and_tuning_afterwards_spares_a_tensor(stand_in, torch):
    @rt.autotune(configs=[{"cubes": 1}, {"cubes": 2}])
    def tuned(x, *, cubes):
        double.over(4)(x, x)

    x, torch.stream = Tensor(stand_in, 4), stand_in.new_handle()
    x.values[:] = 3
    measured = counters["measured"]
    with rt.settings(tune_effort="full"):
        with stand_in.capturing(torch.stream) as graph:
            tuned(x)
        assert (len(graph.work), counters["measured"]) == (1, measured) and (x.values == 3).all()
        tuned(x)
    assert counters["measured"] > measured and (x.values == 6).all()


def test_time_is_taken_between_events(stand_in):
    x = counting(4)
    seconds = x.device._time(lambda: [double.over(4)(x, x) for _ in range(3)])
    assert seconds == pytest.approx(3e-3)
    assert stand_in.calls["cuEventCreate"] == stand_in.calls["cuEventDestroy"]


def test_only_the_first_fault_is_raised_and_only_once():
    x = counting(4)
    double.over(5)(x, counting(9))
    double.over(8)(counting(7), counting(9))
    with pytest.raises(IndexError, match=r"\(4,\)"):
        x.numpy()
    assert x.numpy()[3] == 3


def test_prints_past_the_buffer_are_counted_as_lost(capsys, monkeypatch):
    @rt.kernel
    def chatter(x):
        print(rt.position(), x[0])

    monkeypatch.setattr(report_layout, "PRINT_WORDS", 400)
    chatter.over(109)(counting(1))
    rt.synchronize()
    captured = capsys.readouterr()
    assert captured.out.splitlines() == [f"{i} 0.0" for i in range(100)]
    assert "the rest is lost" in captured.err


def test_a_tensor_map_reaches_the_kernel_whole(stand_in, monkeypatch):
    def load(w, op):
        name = w.tensor_map(op.attr, (1, 0), (32, 8))
        w.line(f'asm volatile("prefetch.tensormap [%0];" :: "l"(&{name}));')
        return "0"

    @rt.kernel
    def first(x, out):
        out[0] = x[0, 0]

    monkeypatch.setitem(emitter._HANDLERS, "load", load)
    monkeypatch.setattr(stand_in, "unrun", [])
    out, arrays = counting(1), [rt.empty((50, 64), device="cuda:0") for _ in range(2)]
    for turn, columns in enumerate((40, 40, 40, 36, 48, 44)):
        first[1, 1](x := arrays[turn % 2][:, :columns], out)
        made = stand_in.tensor_maps[-1]
        assert (made.address, made.extents) == (x._operand.memory.address, [columns, 50])
        assert (made.strides, made.box, made.swizzle) == ([256], [32, 8], 128)
        assert len(stand_in.tensor_maps).to_bytes(8, "little") * 16 in stand_in.unrun[-1]


def test_a_large_matmul_describes_its_operands_to_the_copy_engine(stand_in, monkeypatch):
    monkeypatch.setattr(stand_in, "unrun", [])
    monkeypatch.setattr(stand_in, "tensor_maps", [])
    a, b = (rt.empty(shape, rt.bf16, "cuda:0") for shape in ((2048, 1024), (1024, 4096)))
    with rt.settings(tune_effort="off"):
        ops.matmul(a, b)
    found = {made.address: (made.extents[:2], made.strides[0]) for made in stand_in.tensor_maps}
    assert found[a._operand.memory.address] == ([1024, 2048], 2048)
    assert found[b._operand.memory.address] == ([4096, 1024], 8192)
    assert len(stand_in.unrun) == 1


def test_running_out_of_memory_first_frees_what_only_a_cycle_holds(stand_in):
    cycle = [rt.empty(3 << 30, rt.u8, "cuda:0")]
    cycle.append(cycle)
    for size in (3 << 30, 1 << 70):
        with pytest.raises(rt.DeviceError, match=r"cuda:0 is out of memory .* drop arrays"):
            rt.empty(size, rt.u8, "cuda:0")
    del cycle
    assert rt.empty(3 << 30, rt.u8, "cuda:0").size == 3 << 30


def test_a_ruined_context_is_fatal_and_ends_tuning_with_the_candidates_name(stand_in, monkeypatch):
    x = counting(4)
    monkeypatch.setattr(stand_in, "sticky", "ILLEGAL_ADDRESS")
    for action in (x.numpy, lambda: double.over(4)(x, x)):
        with pytest.raises(rt.DeviceError, match=r"ILLEGAL_ADDRESS.*restart") as caught:
            action()
        assert caught.value.fatal
    stand_in.sticky = None

    @rt.autotune(configs=[{"style": "sound"}, {"style": "wild"}])
    def tuned(x, out, *, style):
        double.over(4)(x, out)
        if style == "wild":
            stand_in.sticky = "ILLEGAL_ADDRESS"

    with pytest.raises(rt.DeviceError, match=r"wild.*broke the device"):
        with rt.settings(tune_effort="full"):
            tuned(x, counting(4))


def test_an_old_driver_is_refused_with_the_release_to_get(stand_in, monkeypatch):
    monkeypatch.setattr(stand_in, "version", 12040)
    with pytest.raises(rt.DeviceError, match=r"for CUDA 12\.4.*upgrade the NVIDIA driver to .*580"):
        Driver()


def test_a_forked_child_is_told_to_spawn():
    x = counting(4)
    double.over(4)(x, x)
    if (child := os.fork()) == 0:
        try:
            rt.synchronize()
            double.over(4)(x, x)
        except rt.DeviceError as error:
            os._exit("spawn" not in str(error))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
