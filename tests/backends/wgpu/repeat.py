"""Looks for wrong results that come and go, by running each test many times in one process.

    python -m tests.backends.wgpu.repeat 50 tests/tile -k wgpu

Each kernel is traced and compiled once. Memory from the pool is filled with NaN before it is used.
"""

import sys

import numpy as np
import pytest

from rooftile.backends.wgpu.device import WgpuDevice
from rooftile.backends.wgpu.executable import ShaderLauncher


def main(times, *arguments):
    class Repeat:
        @pytest.hookimpl(trylast=True)
        def pytest_collection_modifyitems(self, items):
            self.items = items

        @pytest.hookimpl(wrapper=True)
        def pytest_pyfunc_call(self, pyfuncitem):
            for _ in range(int(times) - 1):
                pyfuncitem.obj(
                    **{n: pyfuncitem.funcargs[n] for n in pyfuncitem._fixtureinfo.argnames}
                )
            return (yield)

    pipelines, compile_shader, allocate = {}, ShaderLauncher._compile, WgpuDevice._allocate

    def compile_once(self, shader):
        key = self._queue, self._key, shader.source
        if key not in pipelines:
            pipelines[key] = compile_shader(self, shader)
        return pipelines[key]

    def allocate_poisoned(self, shape, dtype):
        view = allocate(self, shape, dtype)
        with self._queue.lock:
            self._queue.write(view.memory.buffer, 0, np.full(view.memory.buffer.size, 255, "u1"))
        return view

    ShaderLauncher._compile, WgpuDevice._allocate = compile_once, allocate_poisoned
    return pytest.main(["-q", *arguments], plugins=[Repeat()])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
