"""Offsets as sums of products, such as `row * stride + 2 * col + 1`.

The arithmetic wraps as the index type does, so each of these equals its op whatever overflows.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple, Protocol

from rooftile.ir.nodes import Buffer, Op

_MAX_TERMS = 12
_MAX_DEPTH = 24

Product = tuple[Op, ...]  # of atoms: leaves, and ops that are no sum or product


class OpMaker(Protocol):
    """The part of a `Builder` that sums and products need."""

    def index(self, value: int, /) -> Op: ...
    def apply(self, kind: str, /, *args: Op) -> Op: ...


class Polynomial(NamedTuple):
    terms: dict[Product, int]  # never changed, and no coefficient is 0

    @property
    def constant(self) -> int | None:
        """Its value, if it has no atoms."""
        return None if any(self.terms) else self.shift

    @property
    def shift(self) -> int:
        return self.terms.get((), 0)

    @property
    def atoms(self) -> list[Op]:
        return list(dict.fromkeys(atom for product in self.terms for atom in product))

    def plus(self, other: Polynomial, times: int = 1) -> Polynomial:
        """`self + times * other`."""
        terms = dict(self.terms)
        for product, coefficient in other.terms.items():
            terms[product] = terms.get(product, 0) + times * coefficient
        return Polynomial({product: c for product, c in terms.items() if c})

    def split(self, chosen: Callable[[Op], bool]) -> tuple[Polynomial, Polynomial]:
        """The terms that have a chosen atom, and the others."""
        some = {p: c for p, c in self.terms.items() if any(map(chosen, p))}
        return Polynomial(some), Polynomial({p: c for p, c in self.terms.items() if p not in some})

    def factor(self, atom: Op) -> Polynomial:
        """The terms that have `atom`, divided by it."""
        places = ((p, p.index(atom), c) for p, c in self.terms.items() if atom in p)
        return Polynomial({p[:at] + p[at + 1 :]: c for p, at, c in places})

    def build(self, b: OpMaker, value: Callable[[Op], Op] = lambda atom: atom) -> Op:
        total = b.index(0)
        for product, coefficient in sorted(self.terms.items(), key=lambda term: not term[0]):
            factors = [*map(value, product), b.index(coefficient)]
            total = b.apply("add", total, reduce(lambda x, y: b.apply("mul", x, y), factors))
        return total


class Polynomials:
    """Equal leaves are one atom in all that one of these gives."""

    def __init__(self) -> None:
        self._known: dict[Op, Polynomial] = {}
        self._leaves: dict[tuple[str, object], Op] = {}
        self._ranks: dict[Op, int] = {}

    def atom(self, op: Op) -> Op:
        if op.block is None:
            op = self._leaves.setdefault((op.kind, op.attr), op)
        self._ranks.setdefault(op, len(self._ranks))
        return op

    def of(self, op: Op, depth: int = _MAX_DEPTH) -> Polynomial:
        if op not in self._known:
            found = self._expand(op, depth)
            fits = found is not None and len(found.terms) <= _MAX_TERMS
            self._known[op] = found if found and fits else Polynomial({(self.atom(op),): 1})
        return self._known[op]

    def distance(self, first: Op, second: Op) -> int | None:
        """How far one access's offset is past another's, were their arrays one and the same."""

        def renamed(atom: Op) -> Op:
            if atom.kind in ("stride", "extent") and atom.attr[0] is second.attr:
                return self.atom(Op(atom.kind, atom.type, attr=(first.attr, atom.attr[1])))
            return atom

        if not _alike(first.attr, second.attr):
            return None
        total = Polynomial({})
        for access, sign in ((second, 1), (first, -1)):
            for product, coefficient in self.of(access.args[0]).terms.items():
                term = Polynomial({self._ordered(tuple(map(renamed, product))): coefficient})
                total = total.plus(term, sign)
        return total.constant

    def product(self, x: Polynomial, y: Polynomial) -> Polynomial:
        total = Polynomial({})
        for product, coefficient in x.terms.items():
            terms = {self._ordered(product + other): c for other, c in y.terms.items()}
            total = total.plus(Polynomial(terms), coefficient)
        return total

    def _ordered(self, product: Product) -> Product:
        return tuple(sorted(product, key=self._ranks.__getitem__))

    def _expand(self, op: Op, depth: int) -> Polynomial | None:
        if op.kind == "const":
            return Polynomial({(): op.attr} if op.attr else {})
        if not depth or op.kind not in ("add", "sub", "neg", "mul"):
            return None
        x, y = self.of(op.args[0], depth - 1), self.of(op.args[-1], depth - 1)
        if op.kind != "mul":
            return (Polynomial({}) if op.kind == "neg" else x).plus(
                y, 1 if op.kind == "add" else -1
            )
        total = self.product(x, y)
        return total if all(len(product) <= _MAX_TERMS for product in total.terms) else None


def _alike(a: Buffer, b: Buffer) -> bool:
    same_layout = a.dtype is b.dtype and a.unit_strides == b.unit_strides
    return same_layout and a.step == b.step == a.dtype.itemsize
