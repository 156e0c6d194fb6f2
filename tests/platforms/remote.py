"""Runs the `cpu` device's kernels in another process, which is an emulated processor.

Emulation slows Python and LLVM about 15 times, and they are most of a test's work. So pytest runs
natively with this plugin, and traces and compiles for the other processor. Each launch is sent,
with its arrays' bytes, to this module running there, which gives it to its own thread pool.
"""

import ctypes
import os
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

import rooftile as rt
from rooftile.backends.cpu import executable, host, lists, native
from rooftile.backends.cpu.device import CpuDevice
from rooftile.backends.cpu.machine import Machine

PAGE = 4096
MOST_BYTES = 1 << 30
# These watch the memory that a launch touches or takes, and would see it being sent.
WATCHING = ["hidden_blocks_are_skipped", "no_matrix_of_patches_is_made"]


class View(NamedTuple):
    block: int
    offset: int
    shape: tuple
    strides: tuple
    dtype: np.dtype


class Code:
    """The arguments of `executable.link`."""

    def __init__(self, *objects):
        self.objects = objects

    @property
    def library(self):
        pytest.skip("it calls a kernel's functions itself, so its Python must be emulated too")


# In the process of the tests.


def pytest_addoption(parser):
    parser.addoption("--remote", type=int, help="the descriptor of a socket to the other process")


def pytest_configure(config):
    remote, here = Remote(Connection(config.option.remote)), Machine.host()
    config.pluginmanager.register(remote)
    lists.Machine = native.Machine = SimpleNamespace(host=lambda: here)  # which replay lists here
    Machine.host = staticmethod(lambda: remote.machine)
    CpuDevice._launches_natively = False
    executable.link, executable.bind = Code, remote.bind


def pytest_runtest_setup(item):
    if any(words in item.name for words in WATCHING):
        pytest.skip("it watches a launch's memory, so its Python must be emulated too")


def blocks_of(arrays):
    """The stretches of memory that hold these arrays. Arrays that overlap share one."""
    blocks = []
    for low, high in sorted(np.lib.array_utils.byte_bounds(x) for x in arrays if x.size):
        if blocks and low <= blocks[-1][1]:
            blocks[-1][1] = max(high, blocks[-1][1])
        else:
            blocks.append([low, high])
    return blocks


def bytes_at(low, high):
    return np.frombuffer((ctypes.c_uint8 * (high - low)).from_address(low), np.uint8)


def view_of(x, blocks):
    at = x.ctypes.data
    block = next(i for i, (low, high) in enumerate(blocks) if low <= at < high) if x.size else -1
    return View(block, at - blocks[block][0] if x.size else 0, x.shape, x.strides, x.dtype)


class Remote:
    def __init__(self, connection):
        self.connection, self.lock, self.process = connection, threading.Lock(), os.getpid()
        self.machine = connection.recv()
        self.kernels = self.launches = 0

    def ask(self, *request):
        assert os.getpid() == self.process, "a forked child cannot share the socket"
        self.connection.send(request)
        return self.connection.recv()

    def bind(self, code, program):
        fields = [len(message.fields) for message in program.messages]
        outline = fields, program.params, program.census(), program.over_rank
        with self.lock:
            kernel = self.ask("load", code.objects, *outline)
            self.kernels += 1

        def run(grid, *args):
            with self.lock:
                said, fault = self.launch(kernel, grid, args)
            for index, words in said:
                message = program.messages[index]
                sys.stdout.write(message.text(message.decode(words)))
            if isinstance(fault, Fault):
                message = program.messages[fault.args[0]]
                raise message.fault(message.decode(fault.args[1]))
            if fault:
                raise fault

        return run

    def launch(self, kernel, grid, args):
        blocks = blocks_of(x for x in args if isinstance(x, np.ndarray))
        if sum(high - low for low, high in blocks) > MOST_BYTES:
            pytest.skip("its arrays span too much memory to send")
        memory = [bytes_at(low, high) for low, high in blocks]
        before = [(part.ctypes.data % PAGE, part.copy()) for part in memory]
        views = [view_of(x, blocks) if isinstance(x, np.ndarray) else x for x in args]
        after, said, fault = self.ask("launch", kernel, host.thread_count(), grid, before, views)
        self.launches += 1
        for part, (_, old), new in zip(memory, before, after, strict=True):
            np.copyto(part, new, where=new != old)  # the rest may be read-only
        return said, fault

    def pytest_terminal_summary(self, terminalreporter):
        features = " ".join(sorted(self.machine.features))
        terminalreporter.line(
            f"{self.kernels} kernels ran {self.launches} times on {self.machine.cpu} ({features})"
        )


# In the emulated process.


class Fault(Exception):
    """A message's index and its words."""


class Server:
    def __init__(self):
        self.kernels, self.said = [], []

    def message(self, index, fields):
        return SimpleNamespace(
            fields=range(fields),
            decode=list,
            text=lambda words: self.said.append((index, words)) or "",
            fault=lambda words: Fault(index, words),
        )

    def load(self, objects, fields, params, census, over_rank):
        messages = [self.message(*pair) for pair in enumerate(fields)]
        program = SimpleNamespace(
            messages=messages, params=params, census=lambda: census, over_rank=over_rank
        )
        self.kernels.append(executable.bind(executable.link(*objects), program))
        return len(self.kernels) - 1

    def launch(self, kernel, threads, grid, blocks, views):
        memory = [placed(data, offset) for offset, data in blocks]
        args = [array_of(x, memory) if isinstance(x, View) else x for x in views]
        self.said, fault = [], None
        try:
            with rt.settings(threads=threads):
                self.kernels[kernel](grid, *args)
        except Exception as error:
            fault = error
        return memory, self.said, fault


def placed(data, offset):
    """A copy at this offset in a page, since code is compiled for its arrays' alignments."""
    room = np.zeros(len(data) + PAGE, np.uint8)
    copy = room[(offset - room.ctypes.data) % PAGE :][: len(data)]
    copy[:] = data
    return copy


def array_of(view, memory):
    block = memory[view.block] if view.block >= 0 else placed(np.zeros(1, np.uint8), 0)
    return np.ndarray(view.shape, view.dtype, block, view.offset, view.strides)


def serve(descriptor):
    server, connection = Server(), Connection(descriptor)
    connection.send(Machine.host())
    with suppress(EOFError):
        while True:
            name, *arguments = connection.recv()
            connection.send(getattr(server, name)(*arguments))
