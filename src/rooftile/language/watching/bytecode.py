"""Reads from a function's bytecode what it takes from outside, on every Python that we support."""

from __future__ import annotations

import dis
from collections.abc import Callable, Iterator
from functools import wraps
from types import CodeType
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

_T = TypeVar("_T")
Listing = list[dis.Instruction]
Step = tuple[str, Any]  # ("attribute", name), ("item", key) or ("len", None)

_IDLE = ("EXTENDED_ARG", "PUSH_NULL", "PRECALL", "NOP", "NOT_TAKEN")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_ABOUT_AN_ARRAY = ("shape", "dtype", "ndim", "size", "nbytes", "itemsize", "strides", "device")


def _per_code(function: Callable[[CodeType], _T]) -> Callable[[CodeType], _T]:
    """Keeps the answer for as long as the code lives."""
    answers: WeakKeyDictionary[CodeType, _T] = WeakKeyDictionary()

    @wraps(function)
    def answer(code: CodeType) -> _T:
        if (found := answers.get(code)) is None:
            found = answers[code] = function(code)
        return found

    return answer


def _listing(code: CodeType) -> Listing:
    """The instructions that do something. One that follows a jump's target counts as a target."""
    listing, entered = [], False
    for instruction in dis.get_instructions(code):
        entered |= instruction.is_jump_target
        if instruction.opname not in _IDLE:
            listing += [instruction._replace(opname="TARGET", argval=None)] * entered
            listing.append(instruction)
            entered = False
    return listing


class Read(NamedTuple):
    """A use of an outer name, with the attributes and constant items that are taken from it."""

    source: str  # "global", "cell" or "module"
    name: str  # a relative import's starts with dots
    steps: tuple[Step, ...]
    stores: bool
    offset: int


def _is_key(x: Any) -> bool:
    return isinstance(x, int | str) or (type(x) is tuple and all(type(i) is int for i in x))


def _is_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_SUBSCR" or (
        instruction.opname == "BINARY_OP" and instruction.argrepr == "[]"
    )


def _calls(instruction: dis.Instruction, count: int) -> bool:
    return instruction.opname == "CALL" and instruction.arg == count


def _loads_global(instruction: dis.Instruction, *names: str) -> bool:
    return instruction.opname == "LOAD_GLOBAL" and instruction.argval in names


def _steps(listing: Listing, root: int) -> tuple[tuple[Step, ...], int]:
    """The steps that follow the load at `root`, and the place of the instruction after them."""
    steps: list[Step] = []
    at = root + 1
    while True:
        here = listing[at]
        if here.opname in _ATTRIBUTES:
            steps.append(("attribute", here.argval))
        elif here.opname in _CONSTANTS and _is_key(here.argval) and _is_subscript(listing[at + 1]):
            steps.append(("item", here.argval))
            at += 1
        else:
            break
        at += 1
    if _loads_global(listing[root - 1], "len") and _calls(listing[at], 1):
        steps.append(("len", None))
    return tuple(steps), at


def _imports(listing: Listing, at: int) -> Iterator[str]:
    level, taken = listing[at - 2].argval, listing[at - 1].argval
    name = "." * (level if isinstance(level, int) else 0) + listing[at].argval
    yield name
    for part in taken if isinstance(taken, tuple) else ():  # it may be a module itself
        yield name + part if name.endswith(".") else f"{name}.{part}"


@_per_code
def reads(code: CodeType) -> list[Read]:
    """The outer names of this code, and of the functions and classes that it defines."""
    found: dict[Read, Read] = {}
    listing = _listing(code)
    for at, instruction in enumerate(listing):
        kind, name = instruction.opname, instruction.argval
        if kind == "IMPORT_NAME":
            uses = [Read("module", module, (), False, 0) for module in _imports(listing, at)]
        else:
            is_cell = kind.endswith("DEREF") and name in code.co_freevars
            is_global = kind.endswith(("GLOBAL", "GLOBALS", "LOAD_NAME")) and name.isidentifier()
            if not (is_cell or is_global):
                continue
            stores = not kind.startswith("LOAD")
            steps = () if stores else _steps(listing, at)[0]
            uses = [Read("cell" if is_cell else "global", name, steps, stores, 0)]
        for use in uses:
            found.setdefault(use, use._replace(offset=instruction.offset))
    nested = (r for c in code.co_consts if isinstance(c, CodeType) for r in reads(c))
    return [
        *found.values(),
        *(r for r in nested if r.source != "cell" or r.name in code.co_freevars),
    ]


def _names(instruction: dis.Instruction) -> tuple[str, ...]:
    """The attribute or the variables that an instruction loads."""
    return (instruction.argval,) if instruction.opname in _ATTRIBUTES else _variables(instruction)


def _variables(instruction: dis.Instruction) -> tuple[str, ...]:
    """The variables that an instruction loads. From 3.13, one may stand for two."""
    kind, names = instruction.opname, instruction.argval
    if kind.startswith("STORE_FAST_LOAD"):
        return tuple(names[1:])
    if not kind.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME")):
        return ()
    return names if isinstance(names, tuple) else (names,)


@_per_code
def named_contents(code: CodeType) -> dict[str, int]:
    """The variables and attributes that are used for more than their shape, with an offset each."""
    found: dict[str, int] = {}
    listing = _listing(code)
    for at, instruction in enumerate(listing):
        for name in (names := _names(instruction)):
            start = at
            while listing[start].opname in _ATTRIBUTES:
                start -= 1
            after = listing[at + 1]
            measured = _loads_global(listing[start - 1], "len") and _calls(after, 1)
            described = after.opname in _ATTRIBUTES and after.argval in _ABOUT_AN_ARRAY
            if name != names[-1] or not (measured or described):
                found.setdefault(name, instruction.offset)
    nested = (named_contents(c) for c in code.co_consts if isinstance(c, CodeType))
    return {name: 0 for inner in nested for name in inner} | found


@_per_code
def fed_back(code: CodeType) -> list[int]:
    """Where it sets an outer variable or an attribute that it also uses, beyond a `+=`."""
    listing = _listing(code)
    loaded = [i.argval for i in listing if i.opname in (*_ATTRIBUTES, "LOAD_GLOBAL", "LOAD_DEREF")]
    stores = [
        i
        for i in listing
        if i.opname == "STORE_GLOBAL"
        or (i.opname == "STORE_DEREF" and i.argval in code.co_freevars)
        or (i.opname == "STORE_ATTR" and not code.co_name.endswith("init__"))
    ]
    stored = [i.argval for i in stores]
    return [i.offset for i in stores if loaded.count(i.argval) > stored.count(i.argval)]


def _only_adds(listing: Listing, at: int) -> bool:
    """Whether what is loaded at `at` goes on as `.append(...)`, `[key] = ...` or `[key] += ...`."""
    first, *second = listing[at + 1 : at + 3]
    if first.opname in _ATTRIBUTES:
        return first.argval in ("append", "add", "extend")
    return any(first.opname[:4] == "LOAD" and i.opname in ("STORE_SUBSCR", "COPY") for i in second)


@_per_code
def consulted(code: CodeType) -> dict[str, int]:
    """The variables and attributes that are used for more than a tally, with an offset each."""
    found: dict[str, int] = {}
    listing = _listing(code)
    for at, instruction in enumerate(listing):
        for name in _names(instruction):
            if not _only_adds(listing, at):
                found.setdefault(name, instruction.offset)
    nested = (consulted(c) for c in code.co_consts if isinstance(c, CodeType))
    return {name: 0 for inner in nested for name in inner} | found


@_per_code
def only_computes(code: CodeType) -> bool:
    """Whether it has no syntax that makes text of a value or asks what a value is."""
    for i in _listing(code):
        asks = i.opname.startswith(("FORMAT", "CONVERT_VALUE", "BUILD_INTERP", "MATCH_CLASS"))
        formats = i.opname == "BINARY_OP" and i.argrepr.startswith("%")
        if asks or formats or (i.opname in _ATTRIBUTES and i.argval.startswith(("__", "format"))):
            return False
    nested = (c for c in code.co_consts if isinstance(c, CodeType))
    return not inspections(code) and all(map(only_computes, nested))


class Inspection(NamedTuple):
    """A question that no object can answer for itself: `type`, `hasattr`, `getattr` or `is`."""

    function: str
    variables: tuple[str, ...]  # that the subject is made from
    steps: tuple[Step, ...] | None  # from the one variable to the subject, if it is so simple
    attribute: str | None
    offset: int
    compared_with: str | None = None  # a variable, if that is all that the answer is for
    fleeting: bool = False  # whether the subject may be gone by the time that the code returns


def _only_raises(listing: Listing, at: int) -> bool:
    ends = ("RAISE", "RETURN", "STORE", "POP", "JUMP", "TARGET")
    return next((i.opname for i in listing[at:] if i.opname.startswith(ends)), "")[:5] == "RAISE"


@_per_code
def inspections(code: CodeType) -> list[Inspection]:
    found = []
    listing = _listing(code)
    stores = [i.argval for i in listing if i.opname.startswith(("STORE_", "DELETE_"))]
    assigned = {n for names in stores for n in (names if type(names) is tuple else (names,))}
    for at, instruction in enumerate(listing):
        if instruction.opname == "IS_OP" and type(listing[at - 1].argval) is bool:
            names = _variables(listing[at - 2])[-1:]
            found.append(Inspection("is", names, (), None, instruction.offset))
        if not _loads_global(instruction, "type", "hasattr", "getattr"):
            continue
        end = next((i for i in range(at, len(listing)) if listing[i].opname[:4] == "CALL"), at)
        if end == at or _only_raises(listing, end):
            continue
        names = tuple(name for inside in listing[at + 1 : end] for name in _variables(inside))
        steps, after = _steps(listing, at + 1)
        attribute = listing[after].argval if listing[after].opname in _CONSTANTS else None
        is_simple = len(_variables(listing[at + 1])) == 1 and (
            after == end if instruction.argval == "type" else isinstance(attribute, str)
        )
        subject: tuple[tuple[str, ...], tuple[Step, ...] | None, str | None] = names, None, None
        if is_simple:
            subject = names[:1], steps, attribute
        compares = [i.opname for i in listing[end + 2 : end + 3]] in (["IS_OP"], ["COMPARE_OP"])
        other = next(iter(_variables(listing[end + 1])), None) if compares else None
        fleeting = not assigned.isdisjoint(subject[0])
        found.append(Inspection(instruction.argval, *subject, listing[end].offset, other, fleeting))
    return found
