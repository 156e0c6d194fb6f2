"""Code for other systems: Windows's is run here through a shim, and macOS's is read."""

import ctypes
import mmap
import re
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest

import rooftile as rt
from rooftile.backends import cpu
from rooftile.backends.cpu import codegen, coff, executable, jit, linker, lists, native
from rooftile.backends.cpu.device import CpuTarget
from rooftile.backends.cpu.machine import Machine
from rooftile.backends.cpu.native import source
from rooftile.errors import InternalError
from rooftile.runtime import registry, system
from tests.backends.cpu.handwritten import kernel
from tests.backends.cpu.test_device import scale
from tests.backends.cpu.test_long_kernels import window_sum
from tests.systems import WINDOWS

FOR_WINDOWS = "x86_64-pc-windows-gnu"
APPLE = replace(Machine.named("neon"), triple="arm64-apple-darwin23.0.0", cpu="apple-m1")

on_x86 = pytest.mark.skipif(not Machine.host().is_x86, reason="needs x86-64")
on_x86_linux = pytest.mark.skipif(
    (sys.platform, system.processor()) != ("linux", "x86_64"), reason="needs Linux on x86-64"
)


def for_windows(text):
    return jit.compile_object(text, replace(Machine.host(), triple=FOR_WINDOWS))


def own(text, name):
    """A function of this system's, and what keeps it loaded."""
    library = linker.link([jit.compile_object(text, Machine.host())], [name], {})
    return library.addresses[name], library


def placed(objects, outside):
    image = coff.CoffImage(objects)
    memory = mmap.mmap(-1, image.size, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    base = np.frombuffer(memory, np.uint8).ctypes.data
    image.write(base, outside.get)
    return {name: base + offset for name, offset in image.offsets.items()}, memory


CALLER = """
@far = external global i64
@zeros = global [600 x i64] zeroinitializer, align 128
@table = global [2 x ptr] [ptr @piece, ptr getelementptr (i64, ptr @zeros, i64 599)]
declare i64 @piece(i64)
declare i64 @a_function_that_lies_outside(i64)

define x86_64_sysvcc i64 @start(i64 %n) nounwind {
  %function = load volatile ptr, ptr @table
  %last = load volatile ptr, ptr getelementptr (ptr, ptr @table, i64 1)
  %a = call i64 %function(i64 %n)
  %b = call i64 @piece(i64 %a)
  %c = call i64 @a_function_that_lies_outside(i64 %b)
  %d = load i64, ptr @far
  %sum = add i64 %c, %d
  atomicrmw add ptr %last, i64 %sum monotonic
  %total = load volatile i64, ptr getelementptr (i64, ptr @zeros, i64 599)
  ret i64 %total
}"""
PIECE = """
define i64 @piece(i64 %n) nounwind {
  %x = sitofp i64 %n to double
  %y = fmul double %x, 2.5
  %whole = fptosi double %y to i64
  ret i64 %whole
}"""


@on_x86_linux
def test_windows_s_objects_reach_each_other_their_data_and_what_lies_outside():
    negate = "define win64cc i64 @f(i64 %n) { %m = sub i64 0, %n ret i64 %m }"
    (outside, _library), far = own(negate, "f"), np.array([1000])
    objects = [for_windows(CALLER), for_windows(PIECE)]
    names = {"a_function_that_lies_outside": outside, "far": far.ctypes.data}
    addresses, _memory = placed(objects, names)
    start = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(addresses["start"])
    assert [start(4), start(8)] == [1000 - 25, 2000 - 75] and addresses["zeros"] % 128 == 0
    with pytest.raises(InternalError, match="nothing defines a_function"):
        placed(objects, {})


SHIM = """
declare win64cc i64 @their_tasks(ptr)
declare win64cc i32 @their_run(ptr, i64, i64, ptr, ptr)
define i64 @tasks(ptr %args) {
  %count = call win64cc i64 @their_tasks(ptr %args)
  ret i64 %count
}
define i32 @run(ptr %args, i64 %begin, i64 %end, ptr %scratch, ptr %context) {
  %status = call win64cc i32 @their_run(ptr %args, i64 %begin, i64 %end, ptr %scratch, ptr %context)
  ret i32 %status
}"""


@on_x86_linux
def test_a_long_kernel_that_was_compiled_for_windows_gives_the_same(monkeypatch):
    probe, kept = own("define void @probe() { ret void }", "probe")
    held = [kept]

    def load(program):
        module = codegen.emit(program, replace(Machine.host(), triple=FOR_WINDOWS))
        objects = [for_windows(text) for text in (module.text, *module.pieces)]
        addresses, memory = placed(objects, {"__chkstk": probe})
        held.append(memory)
        theirs = {f"their_{name}": addresses[name] for name in ("tasks", "run")}
        shim = linker.link([jit.compile_object(SHIM, Machine.host())], ["tasks", "run"], theirs)
        return executable.bind(native.LoadedCode(shim, module.scratch_bytes), program)

    monkeypatch.setattr(executable, "load", load)
    x, out = np.arange(400, dtype=np.int32), np.zeros(100, np.int32)
    rt.kernel(window_sum.__wrapped__).over(100)(x, out, 37)
    monkeypatch.undo()
    window_sum.over(100)(x, expected := np.zeros_like(out), 37)
    assert len(held) == 2 and expected.all() and (out == expected).all()


@on_x86
@pytest.mark.parametrize("features", [{"avx"}, set()], ids=["xsave", "fxsave"])
def test_the_native_code_for_windows_calls_nothing_of_unix(features):
    machine = Machine(FOR_WINDOWS, "x86-64", frozenset(features), 16, 16)
    image = coff.CoffImage([jit.compile_object(source.text(machine), machine, optimize=False)])
    lower_case = {name for name in image._jumps if name.islower()}
    given = {"ndarray", "thread_count", "place_workers", "find_team"}
    assert lower_case - given == {"___chkstk_ms", "calloc", "memset"}


def test_a_frame_of_many_pages_runs_on_a_new_thread():
    """It touches its lowest byte first. Windows grows a stack only a page at a time."""
    body = """
      %frame = alloca [300000 x i8]
      %lowest = getelementptr i8, ptr %frame, i64 %number
      store volatile i8 7, ptr %lowest
      %byte = load volatile i8, ptr %lowest
      %wide = zext i8 %byte to i64
      store i64 %wide, ptr %cell"""
    run, out = kernel(body), np.zeros(1, np.int64)
    thread = threading.Thread(target=run, args=((1,), out, 0))
    thread.start()
    thread.join()
    assert out[0] == 7


def test_windows_s_large_frames_are_probed():
    text = "define void @f(ptr %g) { %a = alloca [9000 x i8] call void %g(ptr %a) ret void }"
    machine = replace(Machine.named("avx2"), triple=FOR_WINDOWS)
    assert "chkstk" in jit.listing(text, machine).assembly


@pytest.mark.skipif(not WINDOWS, reason="asks Windows")
def test_windows_s_code_is_never_writable_and_goes_with_its_library():
    def state_and_protection(address):
        region = (ctypes.c_uint32 * 12)()
        assert ctypes.windll.kernel32.VirtualQuery(ctypes.c_void_p(address), region, 48)
        return region[8:10]

    address, library = own("define void @f() { ret void }", "f")
    assert state_and_protection(address) == [0x1000, 0x20]  # committed, to read and execute
    del library
    assert state_and_protection(address)[0] == 0x10000  # free


def test_code_for_apple_s_processors_follows_their_convention():
    pool = jit.listing(source.text(APPLE), APPLE).assembly
    kernel_code = CpuTarget(APPLE).listing(scale(3)).assembly
    assert not re.search(r"\b[xw]18\b", pool + kernel_code)  # the system's own register
    assert "sched_setaffinity" not in pool and "_syscall" not in pool


def test_a_variadic_function_is_called_as_one():
    """Apple's convention puts such arguments on the stack. Elsewhere the mistake would not show."""
    for text in (source.text(APPLE), lists.text()):
        for name in re.findall(r"declare \w+ (@\w+)\(.*\.\.\.\)", text):
            assert text.count(name) == 1 + len(re.findall(rf"\.\.\.\)\s+{name}", text)) > 1


@pytest.mark.parametrize(
    "machine",
    [APPLE, replace(Machine.named("avx2"), triple="x86_64-apple-darwin")],
    ids=["arm", "x86"],
)
def test_the_native_code_for_macos_becomes_mach_o(machine):
    for text in (source.text(machine), lists.text()):
        assert jit.compile_object(text, machine, optimize=False)[:4] == b"\xcf\xfa\xed\xfe"


def test_on_arm_a_thread_discards_old_instructions_before_it_runs_a_kernel():
    text = source.text(Machine.named("neon"))
    for function in ("answer", "introduce"):
        assert re.search(
            rf"define internal void @{function}\((?:(?!\ndefine ).)*aarch64\.isb", text, re.DOTALL
        )


@pytest.mark.parametrize(
    ("name", "processor", "bits"),
    [
        ("linux", "ppc64le", 64),
        ("linux", "riscv64", 64),
        ("linux", "x86_64", 32),
        ("freebsd14", "amd64", 64),
        ("win32", "ARM64", 64),
    ],
)
def test_an_unsupported_machine_is_named(monkeypatch, name, processor, bits):
    @rt.kernel
    def one(out: rt.Tensor):
        out[rt.position()] = 1

    out = np.zeros(3)
    with monkeypatch.context() as patch:
        patch.setattr(registry, "_opened", {})
        patch.setattr(
            cpu.host, "sys", type("sys", (), {"platform": name, "maxsize": 2 ** (bits - 1) - 1})
        )
        patch.setattr(system, "processor", lambda: processor)
        assert cpu.find_devices() == []
        for attempt in (
            lambda: one.over(3)(out),
            lambda: rt.ops.sum(out),
            lambda: registry.target("cpu"),
        ):
            with pytest.raises(
                rt.DeviceError, match=f"{bits}-bit Python on {name} with {processor}"
            ):
                attempt()
        with rt.settings(device="sim"):
            one.over(3)(out)
    assert out.all()
