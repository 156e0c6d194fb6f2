"""Builds a CUDA graph from a batch's records, and destroys it once the batch has gone."""

from __future__ import annotations

import weakref
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rooftile.backends.cuda.driver import Context
from rooftile.backends.cuda.native import BatchRecord, LaunchRecord, offset_of
from rooftile.backends.cuda.pool import CudaAllocation, CudaPool
from rooftile.errors import DeviceError

_TURN_BYTES = 4


@dataclass
class _BuiltGraph:
    graph: Any  # an instance's nodes are named by those of its graph, so both are kept
    instance: Any = None
    turn: object = None  # the memory of its turn


class Graphs:
    """Its methods need the context to be current."""

    def __init__(self, context: Context, pool: CudaPool) -> None:
        self._context, self._pool = context, pool
        self._dropped: deque[_BuiltGraph] = deque()

    def build(
        self,
        owner: object,
        batch: NDArray[np.int64],
        launches: NDArray[np.int64],
        stream: int,
        reports: bool,
    ) -> None:
        """A chain of the launches as they are now. The records get the handles."""
        self.destroy_dropped()
        api, call = self._context.api, self._context.call
        built = _BuiltGraph(call("cuGraphCreate", 0))
        weakref.finalize(owner, self._dropped.append, built).atexit = False
        last = []
        if reports:
            built.turn = turn = self._pool.allocate(_TURN_BYTES, stream)
            if not isinstance(turn, CudaAllocation):
                raise DeviceError(f"cuda:{self._context.index} is out of memory for a graph")
            turn.exported = True  # the graph may be launched on any stream
            batch[at := offset_of(BatchRecord, "turn")] = turn.address
            values = api.CUDA_MEMSET_NODE_PARAMS(batch[at:].ctypes.data)
            last = [call("cuGraphAddMemsetNode", built.graph, [], 0, values, self._context.handle)]
            batch[offset_of(BatchRecord, "turn_node")] = int(last[0])
        for launch in launches:
            values = api.CUDA_KERNEL_NODE_PARAMS(launch.ctypes.data)
            last = [call("cuGraphAddKernelNode", built.graph, last, len(last), values)]
            launch[offset_of(LaunchRecord, "node")] = int(last[0])
        built.instance = call("cuGraphInstantiate", built.graph, 0)
        launches[:, offset_of(LaunchRecord, "node_is_stale")] = 0
        batch[offset_of(BatchRecord, "graph")] = int(built.instance)

    def destroy_dropped(self) -> None:
        """The driver keeps an instance until its launches have ended."""
        with suppress(IndexError):  # the queue is empty
            while True:
                built = self._dropped.popleft()
                if built.instance is not None:
                    self._context.call("cuGraphExecDestroy", built.instance)
                self._context.call("cuGraphDestroy", built.graph)
