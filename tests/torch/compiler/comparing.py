"""Runs a function eagerly and compiled, and compares all that a caller could tell apart."""

import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from rooftile.torch.compiler.backend import backend, graphs_of


def compiled(function, **options):
    return torch.compile(function, backend=backend, **options)


def left_to_torch(function):
    """The reason for each op of its graphs that is not lowered."""
    nodes = (node for graph in graphs_of(function) for node in graph.module.graph.nodes)
    return {str(node.target): node.meta["left"] for node in nodes if "left" in node.meta}


def tensors_in(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def twin(x):
    """A copy with the same strides, gaps and all."""
    if x.layout is not torch.strided:
        return x.clone()
    memory = x.untyped_storage().clone()
    made = torch.empty(0, dtype=x.dtype).set_(memory, x.storage_offset(), x.shape, x.stride())
    return made.requires_grad_(x.requires_grad)


def significant_strides(x):
    return [step for n, step in zip(x.shape, x.stride(), strict=True) if n > 1 and x.numel()]


def sharing(tensors):
    memories = [x.untyped_storage().data_ptr() if x.numel() else at for at, x in enumerate(tensors)]
    return [memories.index(memory) for memory in memories]


def run(function, args, seed=0):
    """Its results, its arguments afterwards, and their gradients."""
    args = tree_map_only(torch.Tensor, twin, args)
    torch.manual_seed(seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Rooftile left")
        results = function(*args)
        wanted = [x for x in tensors_in(args) if x.requires_grad]
        outputs = [y for y in tensors_in(results) if y.requires_grad]
        draws = torch.Generator().manual_seed(1)
        seeds = [torch.rand(y.shape, generator=draws).to(y.dtype) for y in outputs]
        found = torch.autograd.grad(outputs, wanted, seeds, allow_unused=True) if outputs else ()
    pairs = zip(wanted, found, strict=False)
    return results, tensors_in(args), [torch.zeros_like(x) if g is None else g for x, g in pairs]


def assert_same(found, expected, layouts=True, **tolerances):
    """Of two results of `run`."""
    torch.testing.assert_close(found, expected, equal_nan=True, **tolerances)
    if layouts:
        ours, theirs = tensors_in(found[:2]), tensors_in(expected[:2])
        assert [*map(significant_strides, ours)] == [*map(significant_strides, theirs)], "strides"
        assert sharing(ours) == sharing(theirs), "aliasing"


def check(function, *args, lowered=True, dynamic=None, **tolerances):
    """The second call replays what the first recorded. Gives the compiled function."""
    ours = compiled(function, dynamic=dynamic, fullgraph=True)
    expected = run(function, args)
    for _ in range(2):
        assert_same(run(ours, args), expected, **tolerances)
    assert graphs_of(ours)
    if lowered:
        assert set(left_to_torch(ours)) <= {"aten.copy_.default"}, left_to_torch(ours)
    return ours
