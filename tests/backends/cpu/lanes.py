"""Runs hand-built programs through the code generator, with no store in between."""

import numpy as np

from rooftile.backends.cpu import codegen, executable, jit
from rooftile.backends.cpu.machine import Machine
from rooftile.runtime.registry import device


def compiled(program):
    module = codegen.emit(program, Machine.host())
    code = jit.compile_object(module.text, Machine.host())
    return executable.bind(executable.link(code, module.scratch_bytes), program)


def agree(program, grid, *args):
    """Assert that the CPU leaves in the arrays what the simulator does."""
    results = []
    for launch in (device("sim")._load(program), compiled(program)):
        copies = [arg.copy() if isinstance(arg, np.ndarray) else arg for arg in args]
        launch(grid, *copies)
        results.append(copies)
    for expected, actual in zip(*results, strict=True):
        np.testing.assert_array_equal(actual, expected)


def assembly(program, target):
    machine = Machine.named(target)
    return jit.listing(codegen.emit(program, machine).text, machine).assembly
