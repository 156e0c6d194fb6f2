"""Makes a function an op of torch's dispatcher.

`torch.library.custom_op` would drop a forward-mode tangent before any code of ours could see it,
and `torch.func.jvp` would then report zeros. So the ops have their own step for autograd.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from rooftile.errors import Error, LaunchError
from rooftile.runtime.tensors import is_watching

_LIBRARY = torch.library.Library("rooftile", "FRAGMENT")
_PLAIN = frozenset((torch.Tensor, torch.nn.Parameter, type(None), bool, int, float))
_any_requires_grad: Callable[..., bool] = getattr(  # torch 2.7 lacks its quick one
    torch._C, "_any_requires_grad", lambda *xs: any(getattr(x, "requires_grad", False) for x in xs)
)

# For each op, what does the same without the dispatcher, where nothing would notice.
SHORTCUTS: dict[str, Callable[..., Any]] = {}


def define(
    signature: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    setup: Callable[..., None] | None = None,
    training: Callable[..., Any] | None = None,
) -> Any:
    """`setup(ctx, inputs, output)` keeps what `backward(ctx, grad)` needs.

    Or else `training` takes its place where a gradient is wanted, and calls ops that have one.
    """
    name = _LIBRARY.define(signature, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.rooftile, name).default
    several = signature.endswith("[]")

    def without_grad(*inputs: Any) -> Any:  # a caller may skip autograd with gradients still on
        if not (torch.is_grad_enabled() and _any_requires_grad(*inputs)):
            return run(*inputs)
        with torch.no_grad():
            return run(*inputs)

    def below_autograd(*inputs: Any) -> Any:
        if _is_unobserved(inputs):
            try:
                return run(*inputs)
            except LaunchError:
                pass  # the dispatcher may know better, as it does for a meta tensor
        with torch._C._AutoDispatchBelowAutograd():
            return op(*inputs)

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = below_autograd(*inputs)
        if setup:
            setup(ctx, inputs, output)
        return tuple(output) if several else output

    def no_backward(ctx: Any, *grads: Any) -> Any:
        raise RuntimeError(
            f"{op} has no autograd formula: for a second derivative, use torch's own op"
        )

    steps = {"forward": staticmethod(forward), "backward": staticmethod(backward or no_backward)}
    recorded: Any = type(f"rooftile_{name}", (torch.autograd.Function,), steps)

    def autograd(*inputs: Any) -> Any:
        if any(map(_has_tangent, inputs)):
            raise Error(
                f"{op} has no forward-mode gradients: use a backward pass, or torch's own op"
            )
        if not (torch.is_grad_enabled() and _any_requires_grad(*inputs)):
            return below_autograd(*inputs)
        if torch._C._are_functorch_transforms_active():
            raise Error(f"{op} has no gradient under torch.func: use torch.autograd.grad")
        if training:
            return training(*inputs)
        output = recorded.apply(*inputs)
        return list(output) if several else output

    def shortcut(*inputs: Any) -> Any:
        if _is_unobserved(inputs):
            try:
                if not (torch.is_grad_enabled() and _any_requires_grad(*inputs)):
                    return run(*inputs)
                if not training:
                    return recorded.apply(*inputs)
            except LaunchError:
                pass
        return op(*inputs)

    SHORTCUTS[name] = shortcut
    _LIBRARY.impl(name, without_grad, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, autograd, "Autograd")
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    return op


def _is_unobserved(inputs: tuple[Any, ...]) -> bool:
    """Whether no subclass, mode, transform, tracer or profiler waits to see the op."""
    return _PLAIN.issuperset(map(type, inputs)) and not (
        is_watching(torch)
        or torch._C._are_functorch_transforms_active()
        or torch.autograd._profiler_enabled()
    )


def _has_tangent(x: object) -> bool:
    """Level 0 is the only one. A compiled graph enters it without telling `forward_ad`."""
    if not isinstance(x, torch.Tensor) or x.layout is not torch.strided:
        return False
    return torch._unpack_dual(x, 0).tangent is not None
