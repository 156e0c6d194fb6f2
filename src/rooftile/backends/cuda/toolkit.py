"""NVIDIA's compiler and disassembler. Neither needs a driver or a GPU."""

from __future__ import annotations

import importlib
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from rooftile.backends.cuda.architectures import Architecture
from rooftile.errors import CompileError, DeviceError, InternalError
from rooftile.runtime import store

_INSTALL = "install it with: pip install 'rooftile[cuda]'"


def bindings(module: str) -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{module}")
    except ImportError as error:
        raise DeviceError(f"CUDA needs the cuda extra ({error}): {_INSTALL}") from None


@cache
def version() -> tuple[int, int]:
    try:
        _, major, minor = bindings("nvrtc").nvrtcVersion()
    except RuntimeError:  # how the bindings say that a library is missing
        raise DeviceError(f"NVRTC, the compiler for CUDA, is missing: {_INSTALL}") from None
    return major, minor


def cubin(source: str, architecture: Architecture) -> bytes:
    """Machine code, and never PTX: a driver refuses PTX that is newer than itself."""
    key = f"cubin {version()} {architecture.name}\n{source}"
    return store.cached_code(key, lambda: build(source, architecture)[0])


def build(source: str, architecture: Architecture, output: str = "CUBIN") -> tuple[bytes, str]:
    """The CUBIN or PTX, and the compiler's log, which tells of registers and spills."""
    release = ".".join(map(str, version()))
    nvrtc = bindings("nvrtc")
    options = [f"--gpu-architecture={architecture.name}", "--std=c++17", "--ptxas-options=-v"]
    options.append("--diag-suppress=177,550")  # unused variables and labels
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [*map(str.encode, options)])
        log = _fetch(nvrtc, "ProgramLog", program).rstrip(b"\0").decode(errors="replace")
        if not status:
            return _fetch(nvrtc, output, program), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    if status == nvrtc.nvrtcResult.NVRTC_ERROR_INVALID_OPTION:
        raise DeviceError(
            f"NVRTC {release} does not know the architecture {architecture.name}: name one that "
            "it does, such as sm_90a, or upgrade with: pip install -U 'rooftile[cuda]'"
        )
    if "ptxas" in log:  # the C++ was sound, but asks for more than the hardware has
        raise CompileError(
            f"{architecture.name} cannot run this kernel. Choose instructions and sizes from "
            f"its properties, or another target. The assembler says:\n{log}"
        )
    raise InternalError(f"NVRTC refused the emitted C++:\n{log}")


def _fetch(nvrtc: Any, what: str, program: Any) -> bytes:
    _, size = getattr(nvrtc, f"nvrtcGet{what}Size")(program)
    data = bytearray(size)
    getattr(nvrtc, f"nvrtcGet{what}")(program, data)
    return bytes(data)


def assembly(source: str, architecture: Architecture) -> str:
    """SASS, or PTX where nvdisasm is not installed."""
    code = cubin(source, architecture)
    disassembler = importlib.import_module("cuda.pathfinder").find_nvidia_binary_utility("nvdisasm")
    if disassembler is None:
        return build(source, architecture, "PTX")[0].rstrip(b"\0").decode()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(code)
        return subprocess.check_output([disassembler, "--print-code", path], text=True)
