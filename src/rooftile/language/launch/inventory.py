"""Writes down all that a trace could read, in words that are the same in every process.

Two traces with equal inventories give the same program. So this knows a closed list of things,
whose whole state it can see, and gives up on any other. Rooftile's functions and classes count by
name, since the digest of its source covers them. The user's count by their code, their text and
all that they name, but not by their module or their file.
"""

from __future__ import annotations

import builtins
import dataclasses
import dis
import functools
import hashlib
import inspect
import marshal
import sys
import types
import typing
from collections.abc import Iterable
from enum import Enum, EnumType, IntFlag
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from rooftile.ir.types import DType, find_dtype
from rooftile.language.core.values import Value
from rooftile.language.frontend.annotations import Annotations
from rooftile.language.frontend.functions import fields_of, function, struct
from rooftile.language.rewriting import texts
from rooftile.language.rewriting.origins import Origin, in_library, origin_of
from rooftile.language.rewriting.twins import (
    OWN_ATTRIBUTES,
    PythonSource,
    is_decorated,
    source_behind,
)
from rooftile.language.watching.bytecode import Read, reads
from rooftile.language.watching.constants import (
    MISSING,
    attributes_of,
    cell_value,
    is_frozen_dataclass,
    is_generated,
)
from rooftile.language.watching.reach import MAX_ARRAY_BYTES

_MOST_WORDS = 200_000
_PLAIN = frozenset((type(None), type(...), bool, int, float, complex, str, bytes))
# Our modules whose code reads nothing of the process while a kernel is traced.
_OUR_PARTS = tuple(
    f"rooftile.{part}"
    for part in "errors ir. language. tile. ops. tune.roofline. runtime.prop "
    "torch.compiler.kernels.".split()
)
# What others provide that only computes. `hash`, `id` and `set` differ from one process to the
# next, and `getattr`, `vars` and their like reach what no bytecode names.
_WHOLE_MODULES = ("math", "cmath", "_operator", "itertools")
_COMPUTING = {
    "builtins": "abs all any bin bool bytes callable chr complex dict divmod enumerate filter "
    "float format hasattr int isinstance issubclass iter len list map max min next object ord pow "
    "print range reversed round slice sorted str sum tuple type zip",
    "numpy": "arange array asarray dtype empty eye finfo full identity iinfo ndarray ones zeros",
    "_functools": "reduce",
    "functools": "partial",
    "dataclasses": "replace",
    "enum": "Enum IntEnum StrEnum Flag IntFlag EnumType",
    "types": "SimpleNamespace",
    "typing": "Generic cast",
}
_PUBLIC = "rooftile", "rooftile.language.api", "rooftile.tile", "rooftile.tile.primitives"
_BOUND = staticmethod, classmethod
_ARRAY_FUNCTION = type(np.sum)
_HARMLESS_DUNDERS = frozenset(("__name__", "__class__", "__call__", "__setattr__"))
_NAMES_OF_TYPES = ("bool", "int", "float", "complex")  # which only an annotation may name
_BUILD_SET = dis.opmap["BUILD_SET"]

# What Python keeps in a class, that either has no bearing on a kernel or is written down apart.
_BOOKKEEPING = frozenset(
    "__module__ __doc__ __dict__ __weakref__ __firstlineno__ __static_attributes__ __annotations__ "
    "__annotations_cache__ __annotate_func__ __annotate__ __dataclass_fields__ "
    "__dataclass_params__ __orig_bases__ __parameters__ __type_params__ __classdictcell__ "
    "_rooftile_struct _rooftile_annotations".split()
)
_OF_ENUMS = {name for name in vars(IntFlag("Sample", "a")) if name[0] == "_" != name[1]}
_CLASS_MAKERS = ("enum", "collections", "dataclasses")
_MADE_AT_RUN_TIME, _IMMUTABLE = 1 << 9, 1 << 8  # among a class's flags


class Unknown(Exception):
    """Something that cannot be written down in full."""


class Inventory:
    """Raises `Unknown`, or else `digest` stands for all that `kernel` and `values` hold."""

    def __init__(self, kernel: PythonSource, values: Iterable[Any]) -> None:
        self.files: list[str] = []  # those of the user's functions
        self.codes: list[CodeType] = []  # of the user's functions
        self._covered: set[tuple[int, str]] = set()  # the globals that may name a type
        self._words: list[Any] = []
        self._within_users = False  # whether the user's code names what is being written down
        self._numbers: dict[int, tuple[int, Any]] = {}  # by id
        try:
            _require_unpatched()
            self._function(kernel.function, kernel)
            self._each(values)
            # Later versions of the format depend on which objects are shared.
            self.digest = hashlib.sha256(marshal.dumps(self._words, 2)).digest()
        except Exception as error:  # a user's object may raise anything when it is looked at
            raise Unknown from error

    def covers(self, annotation: FunctionType) -> bool:
        """Whether it holds what a variable's annotation names, which is in no bytecode."""
        home, code = id(annotation.__globals__), annotation.__code__
        return str not in map(type, code.co_consts) and all(
            use.source == "global" and (home, use.name) in self._covered for use in reads(code)
        )

    def _say(self, *words: Any) -> None:
        self._words.append(words)

    def _each(self, values: Iterable[Any]) -> None:
        items = list(values)
        if len(self._words) + len(items) > _MOST_WORDS:
            raise Unknown
        self._say(len(items))
        for item in items:
            self._add(item)

    def _add(self, x: Any) -> None:
        cls = type(x)
        if cls in _PLAIN:
            self._words.append(x)
        elif known := self._numbers.get(id(x)):
            self._say("again", known[0])
        else:
            # Only the user's code may ask whether two equal values are one object.
            is_value = cls in (tuple, frozenset) or _is_our_value(x)
            if self._within_users or not is_value:
                self._numbers[id(x)] = len(self._numbers), x
            self._value(x)

    def _value(self, x: Any) -> None:
        cls = type(x)
        if cls is tuple:
            self._each(x)
        elif cls is DType or x is MISSING:
            self._say("dtype", x is not MISSING and x.name)
        elif cls in (range, slice):
            self._say(cls.__name__)
            self._each((x.start, x.stop, x.step))
        elif cls is frozenset:  # in its order, which a loop would follow
            self._say("frozenset")
            self._each(x)
        elif isinstance(x, np.dtype) and find_dtype(x) and not x.metadata:
            self._say("numpy.dtype", x.name)
        elif issubclass(cls, np.generic) and in_library(cls.__module__) and find_dtype(x.dtype):
            self._say("number", x.dtype.name, x.tobytes())
        elif x is function or x is struct:  # they would look up the names in annotations
            raise Unknown
        elif callable(x) and (name := _library_name(x)):
            self._say("library", *name)
        elif _is_our_value(x):
            self._our_value(x)
        elif cls is MethodType:
            self._say("method")
            self._each((x.__func__, x.__self__))
        else:
            self._object(x)

    def _our_value(self, x: Any) -> None:
        self._add(type(x))
        for field in dataclasses.fields(x):
            if field.init or field.compare:  # any other is a cache
                value = getattr(x, field.name)
                if type(value) is frozenset and {*map(type, value)} <= {str, DType}:
                    value = "unordered", *sorted(map(repr, value))
                self._add(value)

    def _object(self, x: Any) -> None:
        cls = type(x)
        if cls is FunctionType:
            self._function(x, None)
        elif issubclass(cls, type):
            self._class(x)
        elif cls in (list, dict, set):
            self._say(cls.__name__)
            self._each(x.items() if cls is dict else x)
        elif cls is np.ndarray and x.nbytes <= MAX_ARRAY_BYTES and find_dtype(x.dtype):
            self._say("array", x.dtype.name, x.shape, x.strides, x.flags.writeable, x.tobytes())
            self._add(x.base)
        elif cls is functools.partial:
            self._say("partial")
            self._each((x.func, x.args, *x.keywords.items(), *vars(x).items()))
        elif cls in (staticmethod, classmethod, property, functools.cached_property):
            parts = ("__func__", "fget", "fset", "func", "attrname")
            self._say(cls.__name__)
            self._each(getattr(x, part, None) for part in parts)
        elif cls is Annotations:
            self._each((name, x.role(name)) for name in x.names)
        else:
            self._instance(x)

    def _instance(self, x: Any) -> None:
        cls = type(x)
        held = attributes_of(x)
        self._say("instance")
        self._add(cls)
        if issubclass(cls, Enum):
            held.pop("_inverted_", None)  # a cache
        elif issubclass(cls, tuple):
            self._each(tuple.__iter__(x))
        elif cls is object or any(map(_may_hide_state, cls.__mro__)):
            raise Unknown
        self._each(held.items())

    def _class(self, cls: type) -> None:
        if in_library(cls.__module__) or type(cls) not in (type, EnumType):
            raise Unknown
        if cls.__flags__ & (_MADE_AT_RUN_TIME | _IMMUTABLE) != _MADE_AT_RUN_TIME:  # written in C
            raise Unknown
        self._say("class", cls.__name__, cls.__qualname__)
        self._each(cls.__bases__)
        members = {
            name: _as_member(member)
            for name, member in vars(cls).items()
            if name not in _BOOKKEEPING
        }
        if issubclass(cls, Enum):
            members = {n: m for n, m in members.items() if n not in _OF_ENUMS or _is_method(m)}
            members |= cls.__members__
        self._each(members.items())
        if dataclasses.is_dataclass(cls):
            self._say(repr(cls.__dataclass_params__))  # type: ignore[attr-defined]
            for f in cls.__dataclass_fields__.values():
                given = [
                    (x,) * (x is not dataclasses.MISSING) for x in (f.default, f.default_factory)
                ]
                self._say(f.name, f.init, f.repr, f.compare, f.hash, f.kw_only is True)
                self._each((*given, repr(f._field_type)))  # type: ignore[attr-defined]
        if hasattr(cls, "_rooftile_struct"):
            self._each(fields_of(cls).roles.items())

    def _function(self, f: FunctionType, source: PythonSource | None) -> None:
        outside = self._within_users
        self._within_users = outside or not in_library(f.__globals__.get("__name__"))
        self._say("function", f.__name__)
        self._parts_of_function(f, source)
        self._within_users = outside

    def _parts_of_function(self, f: FunctionType, source: PythonSource | None) -> None:
        self._each(item for item in vars(f).items() if item[0] not in OWN_ATTRIBUTES)
        if is_decorated(f):
            source = source_behind(f)
            self._say("decorated")
            self._each(getattr(source.around, "args", ()))
            self._function(source.function, source)
            return
        code, module = f.__code__, f.__globals__.get("__name__")
        self._code(code)
        self._each((f.__defaults__, *(f.__kwdefaults__ or {}).items()))
        if _is_ours(module):
            self._say(module)
            self._each(map(cell_value, f.__closure__ or ()))
            return
        if in_library(module) or sys.flags.optimize:  # `-O` hides what an `assert` reads
            raise Unknown
        _require_closed(code)
        self.codes.append(code)
        if code.co_filename not in self.files:
            self.files.append(code.co_filename)
        self._say(self.files.index(code.co_filename), _text_of(f, source))
        cells = dict(zip(code.co_freevars, f.__closure__ or (), strict=True))
        for use in [*reads(code), *(Read("global", n, (), False, 0) for n in _NAMES_OF_TYPES)]:
            self._read(f, cells, use)

    def _code(self, code: CodeType) -> None:
        counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
        names = code.co_qualname, code.co_names, code.co_varnames, code.co_freevars
        self._say(code.co_code, code.co_exceptiontable, counts, names, code.co_cellvars)
        self._say(code.co_firstlineno, code.co_linetable, len(code.co_consts))
        for constant in code.co_consts:
            (self._code if type(constant) is CodeType else self._add)(constant)

    def _read(self, f: FunctionType, cells: dict[str, Any], use: Read) -> None:
        """A module counts only by the attribute that is taken, and anything else as a whole."""
        if use.stores or use.source == "module":
            raise Unknown
        if use.source == "cell":
            value = cell_value(cells[use.name])
        else:
            value = f.__globals__.get(use.name, getattr(builtins, use.name, MISSING))
            is_module = type(value) is ModuleType
            if in_library(value.__name__) if is_module else _is_dtype(value):
                self._covered.add((id(f.__globals__), use.name))
        for how, name in use.steps:
            if type(value) is not ModuleType or how != "attribute":
                break
            if in_library(value.__name__):
                self._say("module", value.__name__)
                value = getattr(value, name, MISSING)
            elif (value := vars(value).get(name, MISSING)) is MISSING:
                raise Unknown  # its `__getattr__` may give anything
        self._add(value)


def _is_ours(module: Any) -> bool:
    return origin_of(module) is Origin.OURS and f"{module}.".startswith(_OUR_PARTS)


def _is_our_value(x: Any) -> bool:
    return is_frozen_dataclass(x) and _is_ours(type(x).__module__)


def _require_unpatched() -> None:
    """Refuse if the user has put a function among our public names, or into a public class."""
    spaces = [vars(sys.modules[name]) for name in _PUBLIC if name in sys.modules]
    found: list[Any] = [Value, *(x for space in spaces for x in list(space.values()))]
    classes = {base for x in found if isinstance(x, type) for base in x.__mro__}
    found += (x for cls in classes if _is_ours(cls.__module__) for x in vars(cls).values())
    for x in found:
        f = x.fget if type(x) is property else x.__func__ if type(x) in _BOUND else x
        if type(f) is FunctionType and not in_library(f.__globals__.get("__name__")):
            if not f.__code__.co_filename.startswith("<string>"):  # as a named tuple's are
                raise Unknown


def _library_name(x: Any) -> tuple[str, str] | None:
    """The module and the name under which a function or a class is found, if it only computes."""
    if type(x) is np.ufunc:
        module, name = "numpy", x.__name__
    elif isinstance(x, type | FunctionType | types.BuiltinFunctionType | _ARRAY_FUNCTION):
        module, name = x.__module__, x.__qualname__
    else:
        return None
    if not in_library(module):
        return None
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    if found is not x:
        return None
    if type(x) is FunctionType and not in_library(x.__globals__.get("__name__")):
        return None  # the user's, which has taken the library's name and place
    known = (
        _is_ours(module)
        or module in _WHOLE_MODULES
        or name in _COMPUTING.get(module, "").split()
        or type(x) in (np.ufunc, _ARRAY_FUNCTION)
        or (isinstance(x, type) and issubclass(x, np.generic) and _is_number_type(x))
        or (module == "builtins" and isinstance(x, type) and issubclass(x, Exception))
    )
    return (module, name) if known else None


def _is_dtype(x: Any) -> bool:
    return isinstance(x, DType | type) and find_dtype(x) is not None


def _is_number_type(cls: type) -> bool:
    return issubclass(cls, np.number) or find_dtype(cls) is not None


def _may_hide_state(cls: type) -> bool:
    """Whether its instances may hold more than their attributes, as a class written in C can."""
    if cls in (object, types.SimpleNamespace, typing.Generic):
        return False
    return not _is_ours(cls.__module__) and (in_library(cls.__module__) or "__new__" in vars(cls))


def _is_method(member: Any) -> bool:
    return isinstance(member, FunctionType | classmethod | staticmethod | property)


def _as_member(member: Any) -> Any:
    """A mere name for what Python has made from the fields or the bases of a class."""
    inner, kind = getattr(member, "__func__", member), type(member)
    if type(inner) is FunctionType:
        module = str(inner.__globals__.get("__name__"))
        provided = is_generated(inner) or module in _CLASS_MAKERS or module[:11] == "namedtuple_"
    elif kind is types.MemberDescriptorType:
        provided = "__slots__" in vars(member.__objclass__)
    elif kind in (types.WrapperDescriptorType, types.MethodDescriptorType):
        provided = member.__objclass__.__module__ == "builtins"
    else:
        provided = kind.__name__ == "_tuplegetter"
    if not provided:
        return member
    inner = inspect.unwrap(inner)  # its defaults can be set by hand
    defaults = *(getattr(inner, "__defaults__", None) or ()), getattr(inner, "__kwdefaults__", None)
    return kind.__name__, getattr(inner, "__name__", ""), *map(_unless_marker, defaults)


def _unless_marker(default: Any) -> Any:
    """`dataclass` has one for a field with a factory."""
    if type(default) is dict:
        return {name: _unless_marker(x) for name, x in default.items()}
    return "marker" if type(default).__module__ == "dataclasses" else default


def _require_closed(code: CodeType) -> None:
    """Refuse code that looks behind an object's attributes, or makes a set."""
    hidden = {name for name in code.co_names if name.startswith("__")} - _HARMLESS_DUNDERS
    if hidden or _BUILD_SET in code.co_code[::2]:
        raise Unknown
    for constant in code.co_consts:
        if type(constant) is CodeType:
            _require_closed(constant)


def _text_of(f: FunctionType, source: PythonSource | None) -> str:
    """A trace runs the text, which has what bytecode lacks: the annotations of variables."""
    found = source.texts() if source else texts.at_definition(f)
    if len(found) != 1 or not found[0].certain:
        raise Unknown
    code = f.__code__
    last = max(end or 0 for _, end, _, _ in code.co_positions())
    return "".join(found[0].lines[code.co_firstlineno - 1 : last])
