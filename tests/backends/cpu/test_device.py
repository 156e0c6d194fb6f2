import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from rooftile.backends.cpu import executable, jit, linker
from rooftile.backends.cpu.machine import Machine
from rooftile.backends.cpu.native import source
from rooftile.errors import DeviceError, InternalError, KernelError
from rooftile.ir.builder import Builder
from rooftile.ir.messages import Field, Message, Site
from rooftile.ir.nodes import Buffer, Program
from rooftile.ir.types import f32
from rooftile.runtime import registry
from rooftile.runtime.observe import counters
from rooftile.runtime.settings import settings


def scale(factor, complaint="not positive: "):
    """Prints, checks and multiplies each element of a vector."""
    x = Buffer("x", "global", f32, unit_strides=(True,), alignment=4)
    messages = [Message((text, Field(f32), "\n"), Site(())) for text in ("saw ", complaint)]
    program = Program("scale", [x], over_rank=1, plane_dim=8, messages=messages)
    b = Builder(program)
    i = b.leaf("position", 0)
    value = b.load(x, i)
    b.effect("print", value, attr=0)
    b.effect("check", b.apply("lt", b.const(0, f32), value), value, attr=1)
    b.store(x, i, b.apply("mul", value, b.const(factor, f32)))
    return program


def scaled(program, values):
    x = np.array(values, np.float32)
    registry.device("cpu")._load(program)(x.shape, x)
    return x.tolist()


def test_a_program_runs_and_prints(capsys):
    assert scaled(scale(2), [1, 2.5]) == [2, 5]
    assert capsys.readouterr().out == "saw 1.0\nsaw 2.5\n"


def test_programs_that_share_code_keep_their_own_messages():
    for complaint in ("first ", "second "):
        with pytest.raises(KernelError, match=f"^{complaint}-2.0"):
            scaled(scale(2, complaint), [1, -2])


def test_stored_code_is_loaded_without_the_code_generator(empty_store, monkeypatch):
    scaled(scale(3), [1])
    before = counters["compiled"]
    monkeypatch.setattr(executable, "_loaded", {})
    monkeypatch.setattr(executable, "_build", None)
    assert scaled(scale(3), [2]) == [6] and counters["compiled"] == before


def test_threads_may_compile_at_once():
    factors = [5, 5, 6, 6, 7, 8]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda k: scaled(scale(k), [1])[0], factors)) == factors


def test_properties_and_identity_follow_the_threads_setting():
    device, identities = registry.device("cpu"), set()
    for threads in (1, 5):
        with settings(threads=threads):
            assert device.properties.cores == threads
            identities.add(device._identity)
    assert len(identities) == 2
    assert list(device.properties.cache_bytes) == sorted(device.properties.cache_bytes)


@pytest.mark.parametrize(
    ("name", "lanes", "register"), [("avx2", 8, "%ymm"), ("avx512", 16, "%zmm"), ("neon", 4, ".4s")]
)
def test_each_named_machine_uses_its_widest_registers(name, lanes, register):
    vector = f"<{lanes} x float>"
    text = f"""
    define void @square(ptr %p) "min-legal-vector-width"="0" {{
      %x = load {vector}, ptr %p
      %y = fmul {vector} %x, %x
      store {vector} %y, ptr %p
      ret void
    }}"""
    machine = Machine.named(name)
    products = [line for line in jit.listing(text, machine).assembly.splitlines() if "mul" in line]
    assert len(products) == 1 and register in products[0]
    assert jit.compile_object(source.text(machine), machine, optimize=False)[:4] == b"\x7fELF"

    target = registry.target(f"cpu:{name}")
    assert target.properties.plane_dim == lanes
    listing = target.listing(scale(3))
    assert "@run" in listing.source and register in listing.assembly


def test_loops_are_neither_vectorised_nor_unrolled_unless_they_ask():
    text = """
    define void @square(ptr %p, i64 %n) {
    entry:
      br label %loop
    loop:
      %i = phi i64 [0, %entry], [%j, %loop]
      %q = getelementptr float, ptr %p, i64 %i
      %x = load float, ptr %q
      %y = fmul float %x, %x
      store float %y, ptr %q
      %j = add nsw i64 %i, 1
      %more = icmp slt i64 %j, 64
      br i1 %more, label %loop, label %done HINT
    done:
      ret void
    }
    !0 = distinct !{!0, !1}
    !1 = !{!"llvm.loop.unroll.count", i32 4}"""
    for hint, products in (("", 1), (", !llvm.loop !0", 4)):
        source = jit.listing(text.replace("HINT", hint), Machine.named("avx2")).source
        assert source.count("fmul") == source.count("fmul float") == products


def test_bad_generated_code_is_an_error_and_not_a_crash():
    undominated = "define i8 @f() {\n%a = add i8 %b, 1\n%b = add i8 1, 1\nret i8 %a }"
    unresolved = "declare void @absent()\ndefine void @f() {\ncall void @absent()\nret void }"
    for text in ("nonsense", undominated, unresolved):
        with pytest.raises(InternalError):
            linker.link([jit.compile_object(text, Machine.host())], ["f"], {})


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="reads /proc")
def test_the_host_s_vectors_are_those_that_the_os_reports():
    flags = Path("/proc/cpuinfo").read_text().split()
    expected = 64 if "avx512bw" in flags else 32 if "avx2" in flags else 16
    assert Machine.host().vector_bytes == expected


def test_unknown_names_are_refused():
    with pytest.raises(DeviceError, match="avx2, avx512, avx512vnni, neon"):
        registry.target("cpu:sparc")
    with pytest.raises(DeviceError, match="'cpu'"):
        registry.device("cpu:neon")
