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
FRAME_SIZE = 0x11  # the attribute that holds a function's bytes of local memory


def section(cubin, name):
    (table,), (size, count, names) = (
        struct.unpack_from("<Q", cubin, 40),
        struct.unpack_from("<3H", cubin, 58),
    )
    headers = [struct.unpack_from("<I20xQQ", cubin, table + i * size) for i in range(count)]
    for label, start, length in headers:
        if cubin.startswith(name + b"\0", headers[names][1] + label):
            return cubin[start : start + length]
    raise LookupError(name)


def local_bytes(cubin):
    records, at, most = section(cubin, b".nv.info"), 0, 0
    while at < len(records):
        form, attribute, size = struct.unpack_from("<BBH", records, at)
        if attribute == FRAME_SIZE:
            most = max(most, struct.unpack_from("<I", records, at + 8)[0])
        at += 4 + size * (form == 4)
    return most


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
        self.local_bytes = local_bytes(cubin)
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
