"""Records a call of an op. It runs first, and is then noted as a call that has made its result."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from rooftile.gradients import op_rules
from rooftile.gradients.calls import (
    CallPlan,
    GradientError,
    RecordedCall,
    Slices,
    assign,
    from_parts,
    in_parts,
    is_float_array,
    leaves_of,
)
from rooftile.gradients.op_rules import RESULT, Differentiated
from rooftile.ir.types import DType, find_dtype
from rooftile.ops._arguments import device_for
from rooftile.runtime import tensors
from rooftile.runtime.array import Array
from rooftile.runtime.device import Device, Operand
from rooftile.runtime.differentiating import unrecorded
from rooftile.runtime.operands import is_array, to_operand
from rooftile.runtime.settings import current

_signature = cache(inspect.signature)
_GIVE_POSITIONS = frozenset(("argmax", "argmin", "argsort"))


def _arrays_in(x: Any) -> list[Any]:
    return [leaf for leaf in leaves_of(x) if is_array(leaf) and not isinstance(leaf, bytes)]


def _has_floats(x: Any) -> bool:
    dtypes = (find_dtype(getattr(array, "dtype", np.float64)) for array in _arrays_in(x))
    return any(dtype and dtype.part.is_float for dtype in dtypes)


def call_as_constant(op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What it writes has no gradient."""
    out = _signature(op).bind(*args, **kwargs).arguments.get("out")
    results = []

    def run() -> None:
        with unrecorded():
            results.append(op(*args, **kwargs))

    write: Callable[[], object] = run
    for array in _arrays_in(out) if current.tape else ():
        write = partial(current.tape.copy, None, to_operand(array, "out"), write)
    write()
    return results[0]


def differentiate(
    op: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    record: Callable[[RecordedCall], None],
    dense: Callable[[Any], Any],
) -> Any:
    """`dense` gives an argument, or a recorded copy if its layout allows no gradient."""
    (bound := _signature(op).bind(*args, **kwargs)).apply_defaults()
    given, name = bound.arguments, op.__name__
    out = given.pop("out", None)
    if name in _GIVE_POSITIONS or not (_has_floats(given) or current.tape is None):
        return call_as_constant(op, args, kwargs)
    if (rule := op_rules.RULES.get(name)) is None:
        raise op_rules.refusal(
            f"ops.{name} has no gradient" if name[0] != "_" else "a random draw has no gradient"
        )
    given = {key: dense(x) for key, x in given.items()}
    with unrecorded():
        made = rule(**given)
        call = OpCall(f"ops.{name}", made, given)
        target = None if out is None else to_operand(out, "out")
    result = call.owners[call.result]
    if target is not None and (target.shape, target.dtype) != call.result_type:
        shape, dtype = call.result_type
        raise GradientError(
            f"{name}: out is {find_dtype(target.dtype)} of shape {target.shape}, but must be "
            f"{find_dtype(dtype)} of shape {shape}"
        )
    record(call)
    if target is None:
        return result
    assign.over(target.shape)(result, out)
    return out


class OpCall:
    def __init__(self, name: str, made: Differentiated, given: dict[str, Any]) -> None:
        arrays = {key: x for key, x in given.items() if key in made.needs and x is not None}
        for key, x in {**made.others, RESULT: made.result}.items():
            # A number has no identity, and torch lets nothing write a view that no_grad made.
            arrays[key] = (
                x.detach() if tensors.torch_of(x) else np.asarray(x) if np.isscalar(x) else x
            )
        views = [to_operand(x, key) for key, x in arrays.items()]
        self.name, self.device = (
            name,
            device_for(arrays[RESULT] if isinstance(arrays[RESULT], Array) else views[-1]),
        )
        self.names: Sequence[str] = list(arrays)
        self.values: list[Any] = list(map(in_parts, views))
        self.owners = dict(enumerate(arrays.values()))
        self.result, self.result_type = len(views) - 1, (views[-1].shape, views[-1].dtype)
        self.floats = frozenset(at for at, x in enumerate(self.values) if is_float_array(x))
        self.loads: Collection[int] = range(self.result)
        self.stores: Collection[int] = (self.result,)
        self._rule = made._replace(result=None, others={})
        self._complex = frozenset(at for at, view in enumerate(views) if view.dtype.kind == "c")

    def plan(self, active: frozenset[int]) -> CallPlan:
        way_back = OpWayBack(self._rule, self.names, self._complex, self.device, active)
        return CallPlan(way_back, self.name, self.names, self.loads, self.device)

    def run(self) -> None:
        pass


class OpWayBack:
    changes = writes = ()

    def __init__(
        self,
        rule: Differentiated,
        names: Sequence[str],
        complex_places: frozenset[int],
        device: Device,
        active: Collection[int],
    ) -> None:
        self._rule, self._names, self._complex, self._device = rule, names, complex_places, device
        self.inputs = sorted(at for at in active if names[at] in rule.needs)
        self.outputs = self.replaced = (len(names) - 1,)
        needed = {name for at in self.inputs for name in rule.needs[names[at]]}
        self.reads = [at for at, name in enumerate(names) if name in needed]
        self.slices: Slices = {}
        self.same: Mapping[int, int] = {}

    def narrowed(self, active: Collection[int]) -> OpWayBack:
        return OpWayBack(self._rule, self._names, self._complex, self._device, active)

    def number_dtype(self, place: int) -> DType:
        raise KeyError(place)

    def run(
        self,
        contents: Mapping[int, Operand],
        gradients: Mapping[int, Operand],
        blank: Collection[int] = (),
    ) -> None:
        def array(place: int, view: Operand) -> Array:
            return Array(from_parts(view) if place in self._complex else view, self._device)

        names, [result] = self._names, self.outputs
        kept = {names[at]: array(at, contents[at]) for at in self.reads}
        totals = {names[at]: array(at, gradients[at]) for at in self.inputs}
        with unrecorded():
            for name, term in self._rule.back(array(result, gradients[result]), totals, **kept):
                op_rules.add(term, totals[name], names.index(name) in blank)
