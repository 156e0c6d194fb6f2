"""The processors that code is generated for: this one, and a few well-known others."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from functools import cache

from rooftile.errors import DeviceError

VECTOR_LOOP = "rooftile.loop.vectorize"  # in LLVM IR: marks a loop that LLVM's vectoriser may take
SCHEDULED = "; scheduled\n"  # and this starts a module whose vectors and loops are all chosen


@dataclass(frozen=True)
class Machine:
    triple: str
    cpu: str
    features: frozenset[str]  # LLVM's names, such as "avx2" or "neon"
    vector_bytes: int
    vector_registers: int
    disabled: frozenset[str] = frozenset()  # `cpu` may imply some that a hypervisor has hidden

    @staticmethod
    @cache
    def host() -> Machine:
        from rooftile.backends.cpu.binding import llvm

        # The convention is Microsoft's in either case. MinGW's objects also reach outside data
        # through a pointer, so that it may lie any distance away.
        triple = llvm.get_process_triple().replace("windows-msvc", "windows-gnu")
        try:
            reported = dict(llvm.get_host_cpu_features())
        except RuntimeError:  # LLVM cannot ask every OS. The CPU's name then implies them.
            reported = {}
        if triple.startswith(("aarch64", "arm64")):
            reported["neon"] = True
            if "apple" in triple:
                reported["dotprod"] = True
            elif "linux" in triple:
                reported |= _linux_arm_features()
        features = frozenset(name for name, present in reported.items() if present)
        disabled = frozenset(reported) - features
        return Machine(triple, llvm.get_host_cpu_name(), features, *_vectors(features), disabled)

    @staticmethod
    def named(name: str) -> Machine:
        if name not in _NAMED:
            raise DeviceError(f"unknown CPU target {name!r}: there are {', '.join(_NAMED)}")
        triple, cpu, names = _NAMED[name]
        features = frozenset(names.split())
        return Machine(triple, cpu, features, *_vectors(features))

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def system(self) -> str:
        if "windows" in self.triple:
            return "windows"
        return "macos" if "apple" in self.triple else "linux"

    @property
    def has_fma(self) -> bool:
        return bool(self.features & {"fma", "neon"})

    @property
    def feature_string(self) -> str:
        """The features as LLVM takes them."""
        flags = [f"-{name}" for name in sorted(self.disabled)]
        flags += [f"+{name}" for name in sorted(self.features)]
        if self.vector_bytes == 64:
            flags.append("-prefer-256-bit")  # which LLVM's tuning for Intel's cores turns on
        return ",".join(flags)


def _linux_arm_features() -> dict[str, bool]:
    """Those that LLVM does not report, from the bits of the kernel's AT_HWCAP."""
    auxiliary = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    bits = auxiliary(16)
    return {"fullfp16": bool(bits >> 10 & 1), "dotprod": bool(bits >> 20 & 1)}


def _vectors(features: frozenset[str]) -> tuple[int, int]:
    """The bytes in a vector register, and how many registers there are."""
    if {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= features:
        return 64, 32
    if "avx2" in features:
        return 32, 16
    return 16, 32 if "neon" in features else 16


_X86 = "x86_64-unknown-linux-gnu"
_AVX2 = "sse sse2 sse3 ssse3 sse4.1 sse4.2 popcnt avx avx2 fma f16c bmi bmi2 lzcnt"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512cd avx512dq avx512vl"
_NAMED = {
    "avx2": (_X86, "haswell", _AVX2),
    "avx512": (_X86, "skylake-avx512", _AVX512),
    "avx512vnni": (_X86, "cascadelake", f"{_AVX512} avx512vnni"),
    "neon": ("aarch64-unknown-linux-gnu", "neoverse-n1", "neon fp-armv8 fullfp16 lse dotprod"),
}
