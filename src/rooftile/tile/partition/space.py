"""A space: the named axes of a problem, and how far each one runs."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rooftile.errors import InvalidConfig
from rooftile.runtime.symbolic.numbers import Size


def whole_number(what: str, value: Any, least: int = 1) -> int:
    """`value` as a plain int, so that a NumPy integer specialises a kernel in the same way."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InvalidConfig(f"{what} must be an int, not {value!r}")
    number = operator.index(value)
    if number < least:
        raise InvalidConfig(f"{what} must be at least {least}, not {number}")
    return number


def require_axes(named: Iterable[str], known: tuple[str, ...], owner: str) -> None:
    for axis in named:
        if axis not in known:
            raise InvalidConfig(f"unknown axis {axis!r}: {owner} has the axes {known}")


class Space(Mapping[str, int]):
    """Ordered, named axes and their extents: `Space(m=256, n=256, k=512)`.

    A static extent is compiled into the kernel. A dynamic one is passed at each launch.
    """

    __slots__ = ("_dynamic", "_extents")
    _extents: dict[str, int]
    _dynamic: tuple[str, ...]

    def __init__(self, /, **extents: int) -> None:
        for axis, extent in extents.items():
            if type(extent) not in (int, Size) or extent < 0:
                extents[axis] = whole_number(f"the extent of {axis!r}", extent, 0)
        self._extents = extents
        self._dynamic = ()

    @property
    def axes(self) -> tuple[str, ...]:
        return tuple(self._extents)

    def dynamic(self, *axes: str) -> Space:
        """The same space, with these axes' extents passed at run time."""
        require_axes(axes, self.axes, "the space")
        return self._with_dynamic(
            tuple([axis for axis in self._extents if axis in axes or axis in self._dynamic])
        )

    def is_dynamic(self, axis: str) -> bool:
        require_axes((axis,), self.axes, "the space")
        return axis in self._dynamic

    def _with_dynamic(self, axes: tuple[str, ...]) -> Space:
        space = object.__new__(Space)
        space._extents = self._extents
        space._dynamic = axes
        return space

    def __getitem__(self, axis: str) -> int:
        return self._extents[axis]

    def __iter__(self) -> Iterator[str]:
        return iter(self._extents)

    def __len__(self) -> int:
        return len(self._extents)

    def _key(self) -> tuple[object, ...]:
        return tuple(self._extents.items()), self._dynamic

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, Space) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        extents = ", ".join(f"{axis}={extent}" for axis, extent in self._extents.items())
        dynamic = f".dynamic({', '.join(map(repr, self._dynamic))})" if self._dynamic else ""
        return f"Space({extents}){dynamic}"
