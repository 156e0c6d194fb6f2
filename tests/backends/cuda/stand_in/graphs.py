"""The stand-in's CUDA graphs: those that a capture records, and those that are built by calls."""

import ctypes
from ctypes import c_uint64
from types import SimpleNamespace

from cuda.bindings import driver as api


class Capture:
    """Its streams keep clocks of their own, so that its nodes are checked for races too."""

    def __init__(self, origin, number):
        self.origin, self.number, self.work = origin, number, []
        self.clocks, self.last_uses = {}, {}

    def require_joined(self):
        own = self.clocks.get(self.origin, {})
        for stream, clock in self.clocks.items():
            assert own.get(stream, 0) >= clock[stream], "a stream was not joined to the capture"


class GraphCalls:
    """A part of `StandIn`. A node's values are copied when they are given, as the driver does."""

    def _add_node(self, out, graph, before, count, kind, made):
        nodes = self.handles[graph]["nodes"]
        earlier = list((c_uint64 * count).from_address(before)) if count else []
        assert len(set(earlier)) == count and all(node in nodes for node in earlier)
        node = self.new_handle()
        nodes[node] = SimpleNamespace(kind=kind, earlier=earlier, made=made)
        c_uint64.from_address(out).value = node

    def _kernel_node(self, values):
        given = api.CUDA_KERNEL_NODE_PARAMS(values)
        assert not int(given.kern) and not int(given.ctx)
        grid = given.gridDimX, given.gridDimY, given.gridDimZ
        block = given.blockDimX, given.blockDimY, given.blockDimZ
        rest = given.sharedMemBytes, int(given.kernelParams), int(given.extra)
        return self.prepared_launch(int(given.func), grid, block, *rest)

    def _memset_node(self, values, context):
        given = api.CUDA_MEMSET_NODE_PARAMS(values)
        assert context == self.thread.contexts[-1] and given.elementSize in (1, 2, 4)
        assert given.height == 1 and given.width > 0 and int(given.dst) % given.elementSize == 0
        target = int(given.dst)
        data = given.value.to_bytes(given.elementSize, "little") * given.width
        self.block_at(target, len(data))
        return [target], lambda stream: ctypes.memmove(target, data, len(data))

    def _set_node(self, instance, node, kind, made):
        found = self.handles[instance]
        assert found["graph"] in self.handles, "its node was destroyed with the graph"
        assert found["nodes"][node].kind == kind
        found["nodes"][node].made = made

    def cuGraphCreate(self, out, flags):
        assert flags == 0
        c_uint64.from_address(out).value = self.new_handle({"nodes": {}})

    def cuGraphAddKernelNode(self, out, graph, before, count, values):
        self._add_node(out, graph, before, count, "kernel", self._kernel_node(values))

    def cuGraphAddMemsetNode(self, out, graph, before, count, values, context):
        self._add_node(out, graph, before, count, "memset", self._memset_node(values, context))

    def cuGraphInstantiateWithFlags(self, out, graph, flags):
        assert flags == 0
        nodes = {n: SimpleNamespace(**vars(x)) for n, x in self.handles[graph]["nodes"].items()}
        instance = {"graph": graph, "nodes": nodes, "context": self.thread.contexts[-1]}
        c_uint64.from_address(out).value = self.new_handle(instance | {"last": None})

    def cuGraphExecKernelNodeSetParams(self, instance, node, values):
        self._set_node(instance, node, "kernel", self._kernel_node(values))

    def cuGraphExecMemsetNodeSetParams(self, instance, node, values, context):
        self._set_node(instance, node, "memset", self._memset_node(values, context))

    def cuGraphLaunch(self, instance, stream):
        """Of the nodes that are ready the newest runs first, so that a missing edge shows."""
        assert stream not in self.captures, "a graph cannot be launched into a capture"
        found = self.handles[instance]
        assert found["context"] == self.thread.contexts[-1]
        if found["last"]:  # the launches of one instance follow each other
            self.clocks[stream] |= found["last"]
        waiting = dict(found["nodes"])
        while waiting:
            ready = [n for n, node in waiting.items() if waiting.keys().isdisjoint(node.earlier)]
            addresses, work = waiting.pop(ready[-1]).made
            self.enqueue(stream, addresses, lambda work=work: work(stream))
        found["last"] = self.clocks[stream].copy()

    def cuGraphExecDestroy(self, instance):
        assert "graph" in self.handles.pop(instance)

    def cuGraphDestroy(self, graph):
        assert "graph" not in self.handles.pop(graph)
