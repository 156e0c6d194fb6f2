"""The recorder of a graph, whose list also has steps that call the user's Python."""

from __future__ import annotations

import copy
import operator
import sys
from collections.abc import Callable, Iterator, MappingView, Sequence
from contextlib import ExitStack
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from rooftile.graphs.arrays import GraphArray, disguised
from rooftile.graphs.containers import contents_of, is_instance, leaves_of, mapped
from rooftile.graphs.outside import Outside
from rooftile.graphs.refusals import GraphRefusal, here, refusal, refuse, refuse_reading, unwatched
from rooftile.ir.messages import Site
from rooftile.language.watching.constants import attributes_of, is_inline
from rooftile.runtime.device import DeviceView
from rooftile.runtime.lists.actions import Built
from rooftile.runtime.lists.description import WithAttributes
from rooftile.runtime.lists.reading import ListRules
from rooftile.runtime.lists.recorder import Recorder, Test, passes
from rooftile.runtime.operands import is_array, is_writeable, pinned_device, start_of, to_operand
from rooftile.runtime.outputs import NUMPY, kind_of_array
from rooftile.runtime.overlap import overlap
from rooftile.runtime.settings import current, recorded_by, settings
from rooftile.runtime.symbolic.arrays import MemoryBlock, StandIn
from rooftile.runtime.symbolic.numbers import pinned
from rooftile.runtime.symbolic.worksheet import ObjectSlot, Step

_SETTINGS = ("device", "threads", "tune_effort", "cache_dir")


class LateResult:
    """What a tuned function gave, if that is no array. The graph can only hand it on."""

    def __init__(self, slot: ObjectSlot, value: Any) -> None:
        self._slot, self._value = slot, value

    def _refuse(self, *_: Any) -> NoReturn:
        refuse(
            f"a tuned function gave a {type(self._value).__name__}, which is not known until it "
            "has run. Have it write to an array, or return its result from the graph"
        )

    __getattr__ = __bool__ = __eq__ = __ne__ = __hash__ = __iter__ = __getitem__ = _refuse


for _name in "add sub mul truediv floordiv mod pow".split():
    setattr(LateResult, f"__{_name}__", LateResult._refuse)
    setattr(LateResult, f"__r{_name}__", LateResult._refuse)
for _name in "lt le gt ge neg abs int float index len".split():
    setattr(LateResult, f"__{_name}__", LateResult._refuse)


class Modes(NamedTuple):
    """What a `with` in the body may change for the tuned functions within it."""

    settings: dict[str, Any]
    grad: bool
    inference: bool

    @classmethod
    def now(cls) -> Modes:
        chosen = {name: vars(current)[name] for name in _SETTINGS if name in vars(current)}
        return cls(chosen, *_modes_of_torch())

    def call(self, function: Callable[..., Any], /, *args: Any) -> Any:
        with ExitStack() as stack:
            stack.enter_context(settings(**self.settings))
            if torch := sys.modules.get("torch"):
                stack.enter_context(torch.inference_mode(self.inference))
                stack.enter_context(torch.set_grad_enabled(self.grad))
            return function(*args)


def _modes_of_torch() -> tuple[bool, bool]:
    torch = sys.modules.get("torch")
    return (torch.is_grad_enabled(), torch.is_inference_mode_enabled()) if torch else (True, False)


def _is_host_array(x: Any) -> bool:
    return is_array(x) and not isinstance(x, bytes | GraphArray | StandIn)


def _shares_memory(x: Any, others: list[Any]) -> bool:
    arrays = [other for other in others if other is not x and _is_host_array(other)]
    return any(overlap(to_operand(x, "a result"), to_operand(y, "an argument")) for y in arrays)


def _outline(result: Any, arguments: Any) -> tuple[list[Any], Any]:
    """The parts of a result, and all that the rest of a recording takes for granted about them."""
    given = [x for x in leaves_of(arguments) if _is_host_array(x)]
    leaves = leaves_of(result)

    def facts(x: Any) -> Any:
        if not _is_host_array(x):
            return x is None
        if places := [at for at, other in enumerate(given) if x is other]:
            return "argument", places[0]
        operand = to_operand(x, "the result")
        start = start_of(operand) % (16 if isinstance(operand, DeviceView) else operand.itemsize)
        layout = operand.shape, operand.strides, operand.dtype, start, is_writeable(operand)
        return _shares_memory(x, [*given, *leaves]), type(x), pinned_device(x), layout

    return leaves, mapped(facts, result)


def _call_again(
    function: Callable[..., Any], site: Site, outline: Any, args: Any, kwargs: Any
) -> list[Any]:
    result = function(*args, **kwargs)
    if result is None and outline is True:
        return []
    leaves, now = _outline(result, (args, kwargs))
    if now != outline:
        raise refusal(
            "this call gave a result of another shape, layout or type than when it was recorded. "
            "Pass it its output, or call it outside the graph",
            site,
        )
    return leaves


def _test_again(test: Test, site: Site) -> None:
    if not passes(test):
        raise refusal(
            "this kernel reads a global that the graph itself has changed since the kernel was "
            "compiled. Pass that as an argument",
            site,
        )


def _check_late_reads(unchanged: Callable[[], bool], site: Site) -> None:
    if not unchanged():
        raise refusal(
            "a tuned function, from this call on, assigns something that the graph reads after it. "
            "Have it return that instead",
            site,
        )


def _read_only(view: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    view.flags.writeable = False
    return view


class GraphRecorder(Recorder):
    def __init__(self, rules: ListRules) -> None:
        super().__init__(rules)
        self.refusal: GraphRefusal | None = None  # the first, which the function may have caught
        self.has_constant_arrays = False
        self.modes = Modes.now()  # the caller's
        self.outside = Outside(self, grad=self.modes.grad)
        self._python_has_run = False
        self._first_tuned_call: Site | None = None

    def require_trace(self, fresh: Test, *, reads_arrays: bool) -> None:
        self.require(fresh)
        if self._python_has_run or (reads_arrays and self.actions):
            self.note_call(Built(partial(_test_again, fresh, here()), []))

    def constant_array(self, given: Any, dtype: np.dtype[Any] | None = None) -> GraphArray:
        """For an array that the body has computed on the host, from constants."""
        if any(isinstance(leaf, GraphArray) for leaf in leaves_of(given)):
            refuse_reading("making an array of arrays", "Assign each to a slice")
        operand = to_operand(given, "an array") if is_array(given) else mapped(pinned, given)
        values = np.array(operand, dtype, order="K")
        values.flags.writeable = False
        self.has_constant_arrays |= dtype is None
        x = self.adopt(values)
        if is_array(given) and (kind := kind_of_array(given, values)) != x.kind:
            x = x.as_kind(kind)
        made: GraphArray = disguised(x)
        return made

    def repeat(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Call it now, and at this point of each replay."""
        call, now = self.built(arguments)
        function(*now)
        self.note_call(Built(function, call.parts))
        self._python_has_run = True

    def call_python(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """The same, for a function that gets real arrays and may give some."""
        done: dict[int, Any] = {}
        built, now = self.built((args, kwargs), done)
        with recorded_by(None), unwatched():
            result = function(*now[0], **now[1])
            found, outline = _outline(result, now)
        again = partial(_call_again, function, site := here(), outline)
        self.outside.require(_modes_of_torch, "{}() == {}", self.modes[1:])
        if (modes := Modes.now()) != self.modes:
            changed = dict(modes.settings.items() - self.modes.settings.items())
            again = partial(modes._replace(settings=changed).call, again)
        action = self.note_call(Built(again, built.parts))
        self._python_has_run = self.outside.tuned_has_run = True
        self._first_tuned_call = self._first_tuned_call or site
        given, real = leaves_of((args, kwargs)), leaves_of(now)
        stood_for = {id(self.built(x, done)[1]): x for x in given if isinstance(x, GraphArray)}
        places = iter(range(sys.maxsize))

        def stand_in(x: Any) -> Any:
            at = next(places)
            if x is None:
                return None
            if id(x) in stood_for:
                return stood_for[id(x)]
            with self.sheet.adding_to(action.steps):
                slot = self.sheet.call(operator.getitem, action.result, at)
                if not _is_host_array(x):
                    return LateResult(slot, x)
                if _shares_memory(x, [*real, *found]):
                    refuse(
                        "this call gives an array that shares memory with another of its arguments "
                        "or results. Return the argument itself, and take the view in the graph"
                    )
                made = self._late_array(slot, x)
            for each in given:  # the result's shape may follow from any of them
                own = each._stand_in if isinstance(each, GraphArray) else None
                _ = [pinned(n) for n in ((*own.shape, *own.strides) if own else [each])]
            return disguised(made)

        return mapped(stand_in, result)

    def _late_array(self, slot: ObjectSlot, x: Any) -> StandIn:
        operand, sheet = to_operand(x, "the result"), self.sheet
        device, address = pinned_device(x) or pinned_device(operand), sheet.word(0, varies=True)
        block = MemoryBlock(kind_of_array(x, operand), device, self.allocate, address, array=slot)
        block.operand = sheet.call(to_operand, slot, "the result")
        if isinstance(operand, DeviceView):
            block.misalignment = operand.offset % 16
        else:
            block.aligned = operand.flags.aligned
            sheet.add(Step.ADDRESS, address, block.operand.number)
        return StandIn(block, x, operand, operand.shape, operand.strides, is_writeable(operand))

    def built(self, x: Any, done: dict[int, Any] | None = None) -> tuple[Any, Any]:
        if isinstance(x, LateResult):
            return x._slot, x._value
        if found := self.outside.loaded(x):
            return found
        if not isinstance(x, GraphArray):
            return super().built(x, done)
        own, (built, now) = x._own, super().built(x._own, done)
        if own.kind is NUMPY and not (own.writeable or own.is_whole or own.is_number):
            return Built(_read_only, [built]), _read_only(now)
        return built, now

    def container(self, x: Any) -> tuple[Callable[..., Any] | None, Sequence[Any]] | None:
        if type(x) is tuple:
            return None, x
        if contents := contents_of(x):
            return contents
        if is_instance(x):
            attributes = attributes_of(x)
            return WithAttributes(type(x), [*attributes]), [*attributes.values()]
        return None

    def kept(self, x: Any) -> Any:
        if _is_host_array(x) or isinstance(x, set):
            return Built(partial(copy.deepcopy, copy.deepcopy(x)), [])
        is_closure = isinstance(x, FunctionType) and x.__closure__ and is_inline(x)
        if is_closure or isinstance(x, Iterator | MappingView | partial | MethodType):
            refuse(
                f"a {type(x).__name__} that the body makes cannot be made again without it. Use "
                "arrays and numbers, in tuples, lists, dicts or plain objects"
            )
        return x

    def finish(self) -> None:
        if self._first_tuned_call and (test := self.outside.test_of_late_reads()):
            _check_late_reads(lambda: test[1], self._first_tuned_call)
            self.note_call(Built(_check_late_reads, [test[0], self._first_tuned_call]))
        self.outside.finish()
