"""Makes a build of torch for the CPU hold real CUDA tensors, in the stand-in's memory.

They can be allocated and viewed, and nothing else. Rooftile's native code reads them as on a GPU.
"""

import math
import weakref
from types import SimpleNamespace

import numpy as np
import torch

from rooftile.runtime import dlpack
from rooftile.runtime.addresses import array_at
from tests.backends.cuda.stand_in.installed import STAND_IN


class Current:
    stream = 0


def host_view(tensor):
    dtype, size = torch.empty(0, dtype=tensor.dtype).numpy().dtype, tensor.element_size()
    strides = [size * stride for stride in tensor.stride()]
    owner = SimpleNamespace(dtype=dtype, tensor=tensor)
    return array_at(tensor.data_ptr(), owner, tensor.shape, strides, True)


def over(values, index=0):
    """A tensor on the memory of a NumPy view."""
    return torch.from_dlpack(dlpack.to_capsule(values, (dlpack.CUDA, index)))


def _empty_strided(size, stride, dtype=None, device=None, **_):
    dtype = torch.empty(0, dtype=dtype).numpy().dtype
    span = 1 + sum(step * max(extent - 1, 0) for extent, step in zip(size, stride, strict=True))
    block = STAND_IN.blocks[STAND_IN.new_block(span * dtype.itemsize)]
    block.device = None
    whole = np.frombuffer(block.memory, dtype)
    weakref.finalize(whole, STAND_IN.blocks.pop, block.address)
    strides = [dtype.itemsize * step for step in stride]
    return over(np.lib.stride_tricks.as_strided(whole, size, strides), device.index or 0)


def _empty(size, **options):
    strides = [math.prod(size[axis + 1 :]) for axis in range(len(size))]
    return _empty_strided(size, strides, **options)


torch.cuda._lazy_init = lambda: None
torch.cuda.is_initialized = lambda: True
torch._C._cuda_getCurrentRawStream = lambda index: Current.stream
_library = torch.library.Library("aten", "IMPL")
_library.impl("empty_strided", _empty_strided, "CUDA")
_library.impl("empty.memory_format", _empty, "CUDA")
