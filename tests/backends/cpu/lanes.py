"""Runs hand-built programs through the code generator, with no store in between."""

from dataclasses import replace

import numpy as np

from rooftile.backends.cpu import codegen, executable, jit
from rooftile.backends.cpu.machine import Machine
from rooftile.runtime.registry import device


def compiled(program, vector_bytes=0):
    """With `vector_bytes`, the code that such a machine would get, made to run on this one."""
    host = Machine.host()
    module = codegen.emit(program, replace(host, vector_bytes=vector_bytes or host.vector_bytes))
    code, *pieces = (jit.compile_object(text, host) for text in (module.text, *module.pieces))
    loaded = executable.link(code, module.scratch_bytes, pieces, module.exports)
    return executable.bind(loaded, program)


def agree(program, grid, *args, vector_bytes=0):
    """Assert that the CPU leaves in the arrays what the simulator does."""
    results = []
    for launch in (device("sim")._load(program), compiled(program, vector_bytes)):
        copies = [arg.copy() if isinstance(arg, np.ndarray) else arg for arg in args]
        launch(grid, *copies)
        results.append(copies)
    for expected, actual in zip(*results, strict=True):
        np.testing.assert_array_equal(actual, expected)


def assembly(program, target):
    machine = Machine.named(target)
    return jit.listing(codegen.emit(program, machine).text, machine).assembly
