"""A stand-in for NVIDIA's driver. It tests our code, and is never a run on a GPU.

It is loaded under the driver's name, so calls reach it through the real bindings, and each has the
signature that cuda.h declares. It keeps the documented rules: a current context, the opt-in to
more shared memory, the room for local memory, sticky errors, what a capture forbids, and that two
streams touch one allocation only in an order that events have fixed, in a capture too. Work is done
at once, but counts as running until it is waited for. A broken rule goes to `complaints`.

A kernel with inline PTX cannot run here. Set `unrun` to a list, which then gets each such launch's
parameters, or set `plays_ptx` to run only its protocols. Every word of a tensor map is its place in
`tensor_maps`, counted from 1.
"""

import ctypes
import math
import mmap
import os
import re
import tempfile
import threading
import traceback
from collections import Counter, defaultdict
from contextlib import contextmanager
from ctypes import c_char_p, c_float, c_int, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import NamedTuple

from cuda.bindings import driver as api
from cuda.pathfinder import find_nvidia_header_directory

from rooftile.backends.cuda import toolkit
from rooftile.backends.cuda.architectures import Architecture
from tests.backends.cuda.stand_in import tensor_maps
from tests.backends.cuda.stand_in.graphs import Capture, GraphCalls
from tests.backends.cuda.stand_in.host import HERE, HostKernel, shared_library

MODEL = "stand-in for the driver (no GPU)"
TARGETS = ("sm_80", "sm_90a", "sm_120")
CAPABILITIES = ((9, 0), (7, 5))
IDLE = bool(os.environ.get("STAND_IN_IDLE"))
FIRST_CONTEXT = 0xC0
RESIDENT_UNITS = 4096
NEEDS_NO_CONTEXT = (
    "cuInit",
    "cuDriver",
    "cuDevice",
    "cuCtxPush",
    "cuCtxGet",
    "cuEventDestroy",
    "cuGetProc",
)
SURVIVES_A_FAULT = (*NEEDS_NO_CONTEXT, "cuCtxPop", "cuThreadExchange")


class Refused(Exception):
    """The name of the status that a call returns."""


class Block:
    def __init__(self, size, device, stream):
        self.memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self.size, self.device, self.last_use = size, device, (stream, 0)
        ctypes.memset(self.address, 0x7F, min(size, 1 << 20))


class Event(NamedTuple):
    clock: Counter
    capture: Capture | None
    launches: int


class PerThread(threading.local):
    def __init__(self):
        self.contexts = [FIRST_CONTEXT] if IDLE else []  # as an idle push leaves no trace
        self.capture_mode = 0


def put(pointer, value, c_type=c_uint64):
    c_type.from_address(pointer).value = value


class StandIn(GraphCalls):
    def __init__(self):
        self.version, self.capacity, self.sticky = 13000, 4 << 30, None
        self.complaints, self.calls, self.launches = [], Counter(), []
        self.blocks, self.handles, self.captures = {}, {}, {}
        # By stream: for each stream, how much of its work this one comes after.
        self.clocks, self.ended = defaultdict(Counter), Counter()
        self.process = None  # that started the driver
        self.active, self.tensor_maps, self.unrun = set(), [], None
        self.plays_ptx = False
        self.thread = PerThread()
        self._lock = threading.RLock()
        self._folder = os.environ.get("STAND_IN_FOLDER")  # where processes share what is built
        if not self._folder:
            self._own_folder = tempfile.TemporaryDirectory(prefix="rooftile-stand-in-")
            self._folder = self._own_folder.name
        self._kernels, self._callbacks, self.unloaded = {}, {}, 0
        self._header = Path(find_nvidia_header_directory("cudart"), "cuda.h").read_text()

        source, name = (HERE / "library.cpp").read_text(), "-Wl,-soname,libcuda.so.1"
        path = shared_library(self._folder, source, "-O1", name)
        self._library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
        self._library.run_launch.restype = ctypes.c_bool
        self._finder = ctypes.CFUNCTYPE(c_void_p, c_char_p)(self._find)
        finder = ctypes.cast(self._finder, c_void_p).value
        c_void_p.in_dll(self._library, "find_function").value = finder
        self._cubin, toolkit.cubin = toolkit.cubin, self._remember

    def _remember(self, source, architecture):
        code = self._cubin(source, architecture)
        self.thread.compiled = code, source, architecture
        return code

    def _find(self, name):
        name = name.decode()
        if not hasattr(self, name):
            return None
        spelled = name.removesuffix("WithFlags")  # the header renames it with a macro
        declared = re.search(rf"CUresult CUDAAPI {spelled}\((.*?)\);", self._header, re.S)[1]
        narrow = r"(unsigned|CUdevice|int|cuuint32_t|CUtensorMap\w+|\w+[aA]ttribute) [^*]*"
        types = [
            c_uint if re.fullmatch(narrow, parameter.strip()) else c_uint64
            for parameter in declared.split(",")
            if parameter != "void"
        ]
        signature = ctypes.CFUNCTYPE(c_int, *types)
        callback = self._callbacks.setdefault(name, signature(lambda *a: self._call(name, a)))
        return ctypes.cast(callback, c_void_p).value

    def _call(self, name, args):
        self.calls[name] += 1
        try:
            assert self.process in (None, os.getpid()), "the driver was started before a fork"
            if self.sticky and not name.startswith(SURVIVES_A_FAULT):
                raise Refused(self.sticky)
            assert self.thread.contexts or name.startswith(NEEDS_NO_CONTEXT), "no current context"
            with self._lock:
                getattr(self, name)(*args)
        except Refused as status:
            return api.CUresult[f"CUDA_ERROR_{status}"]
        except Exception:
            self.complaints.append(f"{name}: {traceback.format_exc()}")
            return api.CUresult.CUDA_ERROR_INVALID_VALUE
        return 0

    # What tests use to play another library's part.

    def new_handle(self, value=None):
        handle = 0x1000 + self.calls["handles"]
        self.calls["handles"] += 1
        self.handles[handle] = value
        return handle

    def new_block(self, size, stream=None):
        if sum(block.size for block in self.blocks.values()) + size > self.capacity:
            raise Refused("OUT_OF_MEMORY")
        block = Block(size, self.thread.contexts[-1] if self.thread.contexts else None, stream)
        self.blocks[block.address] = block
        return block.address

    def enqueue(self, stream, addresses, work):
        """Do `work`, which touches these addresses, or record it if `stream` is capturing."""
        assert stream < 3 or stream in self.handles, "no such stream"
        clock, capture = self._clock(stream), self.captures.get(stream)
        clock[stream] += 1
        for block in map(self.block_at, addresses):
            other, tick = capture.last_uses.get(block, (None, 0)) if capture else block.last_use
            assert clock[other] >= tick, f"streams {other} and {stream} race for an allocation"
            for context in self.thread.contexts[-1:]:
                assert block.device in (None, context), "another device's memory"
            if capture:
                capture.last_uses[block] = stream, clock[stream]
            else:
                block.last_use = stream, clock[stream]
        if capture:
            capture.work.append((addresses, work))
        else:
            work()

    @contextmanager
    def capturing(self, stream):
        """Gives the capture, which `replay` takes. As torch does, it first waits for the device."""
        self.finish()
        capture = self.captures[stream] = Capture(stream, self.new_handle())
        try:
            yield capture
            capture.require_joined()
        finally:
            self.captures = {s: other for s, other in self.captures.items() if other is not capture}

    def replay(self, capture, stream=0):
        for addresses, work in capture.work:
            self.enqueue(stream, addresses, work)

    def wait_stream(self, stream, other):
        self.cuEventRecord(event := self.new_handle(), other)
        self.cuStreamWaitEvent(stream, event, 0)

    def finish(self):
        """All work so far ends."""
        for clock in list(self.clocks.values()):
            self._settle(clock)

    def _clock(self, stream):
        capture = self.captures.get(stream)
        return capture.clocks.setdefault(stream, Counter()) if capture else self.clocks[stream]

    def block_at(self, address, size=0):
        for block in self.blocks.values():
            if block.address <= address and address + size <= block.address + block.size:
                return block
        raise AssertionError("memory that is freed, or was never allocated")

    def _outside_capture(self):
        assert not self.captures or self.thread.capture_mode == 2, "this ends the capture"

    def _settle(self, clock):
        self.ended |= clock
        for block in self.blocks.values():
            if clock[block.last_use[0]] >= block.last_use[1]:
                block.last_use = None, 0

    # Devices and contexts.

    def cuInit(self, flags):
        assert flags == 0
        self.process = os.getpid()

    def cuGetProcAddress(self, name, out, version, flags, status):
        assert 12000 <= version <= self.version, "older versions have other parameters"
        assert flags == 0, "the default stream is the legacy one"
        name = ctypes.string_at(name)
        idle = IDLE and getattr(self._library, f"idle_{name.decode()}", 0)
        put(out, ctypes.cast(idle, c_void_p).value if idle else self._find(name))
        put(status, 0, c_int)

    def cuDriverGetVersion(self, out):
        put(out, self.version, c_int)

    def cuDeviceGetCount(self, out):
        put(out, len(CAPABILITIES), c_int)

    def cuDeviceGet(self, out, index):
        put(out, range(len(CAPABILITIES))[index], c_int)

    def cuDeviceGetName(self, out, length, device):
        ctypes.memmove(out, MODEL.encode() + b"\0", len(MODEL) + 1)

    def cuDeviceTotalMem(self, out, device):
        put(out, self.capacity)

    def cuDeviceGetAttribute(self, out, attribute, device):
        values = {
            "COMPUTE_CAPABILITY_MAJOR": CAPABILITIES[device][0],
            "COMPUTE_CAPABILITY_MINOR": CAPABILITIES[device][1],
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": (227 << 10, 64 << 10)[device],
            "MEMORY_POOLS_SUPPORTED": device == 0,
            "MULTIPROCESSOR_COUNT": 2,
            "MAX_THREADS_PER_MULTIPROCESSOR": RESIDENT_UNITS // 2,
            "L2_CACHE_SIZE": 1 << 20,
        }
        name = api.CUdevice_attribute(attribute).name.removeprefix("CU_DEVICE_ATTRIBUTE_")
        put(out, values[name], c_int)

    def cuDevicePrimaryCtxGetState(self, device, flags, active):
        put(active, device in self.active, c_int)

    def cuCtxGetCurrent(self, out):
        put(out, self.thread.contexts[-1] if self.thread.contexts else 0)

    def cuDevicePrimaryCtxRetain(self, out, device):
        self.active.add(device)
        put(out, FIRST_CONTEXT + device)

    def cuCtxPushCurrent(self, context):
        self.thread.contexts.append(context)

    def cuCtxPopCurrent(self, out):
        put(out, self.thread.contexts.pop())

    def cuCtxSynchronize(self):
        assert not self.captures, "this ends the capture"
        self.finish()

    # Streams and events.

    def cuThreadExchangeStreamCaptureMode(self, mode):
        previous, self.thread.capture_mode = (
            self.thread.capture_mode,
            c_int.from_address(mode).value,
        )
        put(mode, previous, c_int)

    def cuStreamCreate(self, out, flags):
        put(out, self.new_handle())

    def cuStreamIsCapturing(self, stream, out):
        put(out, stream in self.captures, c_int)

    def cuStreamGetCaptureInfo(self, stream, status, number, graph, nodes, edges, count):
        put(status, stream in self.captures, c_int)
        put(number, self.captures[stream].number if stream in self.captures else 0)
        put(count, 0)

    def cuStreamSynchronize(self, stream):
        assert stream not in self.captures, "this ends the capture"
        self._settle(self.clocks[stream])

    def cuEventCreate(self, out, flags):
        put(out, self.new_handle())

    def cuEventDestroy(self, event):
        del self.handles[event]

    def cuEventRecord(self, event, stream):
        assert event in self.handles
        self.handles[event] = Event(
            self._clock(stream).copy(), self.captures.get(stream), len(self.launches)
        )

    def cuEventQuery(self, event):
        self._outside_capture()
        assert not self.handles[event].capture, "this ends the capture"
        if self.handles[event].clock - self.ended:
            raise Refused("NOT_READY")

    def cuStreamWaitEvent(self, stream, event, flags):
        clock, capture, _ = self.handles[event]
        if capture and stream not in self.captures:  # which joins the capture
            assert stream > 1, "the legacy stream cannot be captured"
            self.captures[stream] = capture
        assert capture is self.captures.get(stream), "a graph cannot wait for work outside it"
        own = self._clock(stream)
        own |= clock

    def cuEventElapsedTime(self, out, start, end):
        first, last = self.handles[start], self.handles[end]
        assert not (first.capture or last.capture)
        if last.clock - self.ended:
            raise Refused("NOT_READY")
        put(out, last.launches - first.launches, c_float)  # 1 ms for each launch

    # Memory.

    def cuMemPoolCreate(self, out, properties):
        given = api.CUmemPoolProps(properties)
        assert given.location.id == 0, "this device has no pools"
        assert given.allocType == api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        assert given.location.type == api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        put(out, self.new_handle(FIRST_CONTEXT + given.location.id))

    def cuMemPoolSetAttribute(self, pool, attribute, value):
        assert 0 < c_uint64.from_address(value).value <= self.capacity

    def cuMemPoolTrimTo(self, pool, size):
        assert pool in self.handles

    def cuMemAlloc(self, out, size):
        self._outside_capture()
        put(out, self.new_block(size))

    def cuMemFree(self, address):
        self._outside_capture()
        assert not self.blocks.pop(address).last_use[1], "it may still be in use"

    def cuMemAllocFromPoolAsync(self, out, size, pool, stream):
        assert self.handles[pool] == self.thread.contexts[-1]
        assert stream not in self.captures, "a graph that allocates and never frees runs only once"
        address = self.new_block(size, stream)
        self.enqueue(stream, [address], lambda: put(out, address))

    def cuMemFreeAsync(self, address, stream):
        self._outside_capture()
        assert stream not in self.captures, "a graph would free it at each replay"
        self.enqueue(stream, [address], lambda: self.blocks.pop(address))

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        self.block_at(target, size)
        self.enqueue(stream, [target], lambda: ctypes.memmove(target, source, size))

    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        self.block_at(source, size)
        self.enqueue(stream, [source], lambda: ctypes.memmove(target, source, size))

    def cuMemsetD8Async(self, target, byte, size, stream):
        block = self.block_at(target, size)
        if size == block.size and not byte & 0xFF:  # leaves large arrays' pages untouched
            self.enqueue(stream, [target], lambda: block.memory.madvise(mmap.MADV_DONTNEED))
        else:
            self.enqueue(stream, [target], lambda: ctypes.memset(target, byte & 0xFF, size))

    def cuTensorMapEncodeTiled(self, out, *arguments):
        assert CAPABILITIES[self.thread.contexts[-1] - FIRST_CONTEXT] >= (9, 0) and out % 64 == 0
        self.tensor_maps.append(made := tensor_maps.checked(*arguments))
        boxes = (c_uint * 2**16).in_dll(self._library, "map_bytes")
        boxes[len(self.tensor_maps) % 2**16] = math.prod(made.box) * made.itemsize
        ctypes.memmove(out, len(self.tensor_maps).to_bytes(8, "little") * 16, 128)

    # Kernels.

    def cuModuleLoadData(self, out, image):
        self._outside_capture()
        code, source, architecture = self.thread.compiled
        assert ctypes.string_at(image, len(code)) == code and code.startswith(b"\x7fELF")
        capability = CAPABILITIES[self.thread.contexts[-1] - FIRST_CONTEXT]
        assert divmod(architecture.capability, 10) == capability
        if source not in self._kernels:
            kernel = self._kernels[source] = HostKernel(self._folder, source, code, self.plays_ptx)
            for name in TARGETS if kernel.entry and not self.plays_ptx else ():
                self._cubin(source, Architecture.named(name))
        put(out, self.new_handle((code, self._kernels[source], self.thread.contexts[-1])))

    def cuModuleGetFunction(self, out, module, name):
        code, kernel, context = self.handles[module]
        assert b".text." + ctypes.string_at(name) + b"\0" in code
        loaded = {"kernel": kernel, "context": context, "shared": 48 << 10, "module": module}
        put(out, self.new_handle(loaded))

    def cuModuleUnload(self, module):
        self._outside_capture()
        assert self.handles.pop(module)[2] == self.thread.contexts[-1]
        self.unloaded += 1

    def cuFuncSetAttribute(self, function, attribute, value):
        assert api.CUfunction_attribute(attribute).name.endswith("MAX_DYNAMIC_SHARED_SIZE_BYTES")
        assert value <= 227 << 10
        self.handles[function]["shared"] = value

    def cuLaunchKernel(self, function, x, y, z, units, dy, dz, shared, stream, pointers, extra):
        launch = self.prepared_launch(function, (x, y, z), (units, dy, dz), shared, pointers, extra)
        self.enqueue(stream, launch[0], lambda: launch[1](stream))

    def prepared_launch(self, function, cubes, block, shared, pointers, extra):
        """The addresses that it touches, and a function of the stream that does it."""
        (x, y, z), (units, dy, dz) = cubes, block
        loaded = self.handles[function]
        kernel = loaded["kernel"]
        assert loaded["context"] == self.thread.contexts[-1], "another context's function"
        assert 0 < x < 2**31 and 0 < y < 2**16 and 0 < z < 2**16
        assert (units, dy, dz, extra) == (kernel.units, 1, 1, 0)
        assert shared <= loaded["shared"], "more shared memory than was opted in to"
        free = self.capacity - sum(block.size for block in self.blocks.values())
        if kernel.local_bytes > 512 << 10 or kernel.local_bytes * RESIDENT_UNITS > free:
            raise Refused("OUT_OF_MEMORY")
        places = (c_void_p * len(kernel.sizes)).from_address(pointers) if kernel.sizes else []
        values = [
            ctypes.create_string_buffer(ctypes.string_at(place, size))
            for place, size in zip(places, kernel.sizes, strict=True)
        ]
        arrays = [v for v, name in zip(values, kernel.types, strict=True) if name == "char*"]
        addresses = [c_uint64.from_buffer(value).value for value in arrays]

        def run(stream):
            assert loaded["module"] in self.handles, "the kernel's module has been unloaded"
            if not kernel.entry:
                assert self.unrun is not None, "the host cannot run a kernel with inline PTX"
                self.unrun.append([value.raw[:-1] for value in values])
                return
            table = (c_void_p * len(values))(*map(ctypes.addressof, values))
            grid = (c_uint * 3)(x, y, z)
            self.launches.append((stream, (x, y, z)))
            if not self._library.run_launch(
                kernel.entry, table, grid, units, shared, kernel.cooperates
            ):
                self.complaints.append("a kernel broke a rule: see `run_launch`")

        return [address for address in addresses if address], run
