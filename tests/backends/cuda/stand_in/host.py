"""Compiles emitted C++ for the host, where undefined behaviour ends the process."""

import ctypes
import hashlib
import os
import re
import struct
import subprocess
from pathlib import Path

from rooftile.backends.cuda.dialect import CUDA
from rooftile.backends.cuda.emitter import ENTRY
from tests.backends.cuda.stand_in import ptx

HERE = Path(__file__).parent
CHECKS = "signed-integer-overflow,shift,alignment,float-cast-overflow,integer-divide-by-zero"
# A cubin's record of one parameter: its ordinal, its offset, and a word with its size from bit 18.
PARAMETER = re.compile(rb"\x04\x17\x0c\x00\0\0\0\0(.{8})", re.S)
FRAME = re.compile(rb"\x04\x11\x08\x00.{4}(.{4})", re.S)  # a function's bytes of local memory


def shared_library(folder, source, *flags):
    path = Path(folder, hashlib.sha256(source.encode()).hexdigest() + ".so")
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-pipe", "-w", f"-I{HERE}", *flags]
    if not path.exists():
        draft = path.with_suffix(f".{os.getpid()}")
        command += ["-o", draft, "-xc++", "-", "-lgcc"]
        subprocess.run(command, input=source, text=True, check=True)
        draft.replace(path)
    return path


class HostKernel:
    """It takes its parameters' sizes from the cubin, as the driver does."""

    def __init__(self, folder, source, cubin, plays_ptx):
        heading, body = source[source.index(ENTRY) :].split(") {\n", 1)
        self.types = [line.split()[-2] for line in heading.splitlines()[1:] if line.strip()]
        records = sorted({struct.unpack("<HHI", found) for found in PARAMETER.findall(cubin)})
        self.sizes = [word >> 18 for _, _, word in records]
        self.local_bytes = max(int.from_bytes(size, "little") for size in FRAME.findall(cubin))
        self.units = int(re.search(r"__launch_bounds__\((\d+)", source)[1])
        self.cooperates = bool(re.search(r"\(lanes|__syncthreads|for \(;;\)", body))

        source = source.replace(CUDA.prelude, '#include "shim.h"\n')
        self.entry = None
        if plays_ptx:
            source, self.cooperates = ptx.played(source), True
        if re.search(r"\basm\b", source):
            return
        source = re.sub(r"extern __shared__.*", "char* shared_memory = cube_memory;", source)
        values = ", ".join(f"*({name}*)p[{i}]" for i, name in enumerate(self.types))
        source += f'extern "C" void entry(void** p) {{ {ENTRY}({values}); }}'
        flags = [f"-fsanitize={CHECKS}", "-fsanitize-undefined-trap-on-error", "-nostdlib"]
        flags += ["-fno-strict-aliasing", "-fno-exceptions", "-Wl,-Bsymbolic"]
        self.entry = ctypes.CDLL(shared_library(folder, source, *flags)).entry
