"""Dot products of packed bytes and halves, by the best instructions that a processor has."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from rooftile.backends.cpu.codegen.text import Code, Reg
from rooftile.ir.nodes import Block, Op

# By the words in a register: the features that give the instruction, and LLVM's name for it.
Forms = dict[int, tuple[str, str]]

_PMADDWD: Forms = {
    4: ("sse2", "x86.sse2.pmadd.wd"),
    8: ("avx2", "x86.avx2.pmadd.wd"),
    16: ("avx512bw", "x86.avx512.pmaddw.d.512"),
}
_PMADDUBSW: Forms = {
    4: ("ssse3", "x86.ssse3.pmadd.ub.sw.128"),
    8: ("avx2", "x86.avx2.pmadd.ub.sw"),
    16: ("avx512bw", "x86.avx512.pmaddubs.w.512"),
}
_VPDPBUSD: Forms = {
    4: ("avxvnni avx512vnni", "x86.avx512.vpdpbusd.128"),
    8: ("avxvnni avx512vnni", "x86.avx512.vpdpbusd.256"),
    16: ("avx512vnni", "x86.avx512.vpdpbusd.512"),
}
_SDOT: Forms = {4: ("dotprod", "aarch64.neon.sdot.v4i32.v16i8")}
_UDOT: Forms = {4: ("dotprod", "aarch64.neon.udot.v4i32.v16i8")}
_SMULL: Forms = {4: ("neon", "aarch64.neon.smull.v4i32")}

_TOP_BITS = 0x80808080
_MOST_IN_A_HALF = 2**15 - 1
_INSTRUCTIONS = 4  # that are left of a register's product
_DEEPEST = 6  # ops that are searched for a mask


class _Sum(NamedTuple):
    """A register's sums in parts, so that a chain of products brings them together only once."""

    words: Reg
    halves: Reg | None = None  # two 16-bit sums for each word, which are yet to be added
    most: int = 0  # that either of those can be, in magnitude
    excess: Reg | None = None  # which is yet to be subtracted


class _Bytes(NamedTuple):
    words: Reg
    signed: bool
    greatest: int  # that any of them can be, read as unsigned

    @property
    def fits_signed(self) -> bool:
        return self.signed or self.greatest < 128

    @property
    def fits_unsigned(self) -> bool:
        return not self.signed or self.greatest < 128


class ByteProducts:
    """Operands are i32s, or vectors of any number of them. The work is done on whole registers."""

    def __init__(self, code: Code, features: frozenset[str]) -> None:
        self.code, self.features = code, features
        self._halves = _SMULL if self._has(_SMULL) else _PMADDWD  # what multiplies those
        self._sums: dict[Reg, list[_Sum]] = {}
        self._terms: dict[Reg, tuple[Reg, Reg]] = {}  # of each `dot2` that is still their sum
        self._uses: dict[Block, Counter[Op]] = {}

    def dot2(self, a: Reg, b: Reg) -> Reg:
        if a.bits != 32 or a.width < 2:
            return self._dot2_by_shifts(a, b)
        pairs = list(zip(self._split(a, self._halves), self._split(b, self._halves), strict=True))
        if self._halves is _PMADDWD:
            return self._joined([self._dot2(*pair) for pair in pairs], a)
        terms = zip(*(self._widening_products(*pair) for pair in pairs), strict=True)
        low, high = (self._joined(list(parts), a) for parts in terms)
        self._terms[result := self.code.binary("add", low, high)] = low, high
        return result

    def add_dot2(self, total: Reg, products: Reg) -> Reg:
        """NEON adds each of the two products to a sum as it multiplies."""
        if products not in self._terms:
            return self.code.binary("add", total, products)
        low, high = self._terms[products]
        return self.code.binary("add", self._in_order("add", total, low), high)

    def dot4(self, op: Op, a: Reg, b: Reg, c: Reg) -> Reg:
        """Each result is written out whole, and LLVM drops those that only continue a chain."""
        before = self.code.unbranched
        ways = (_SDOT, self._by_neon), (_VPDPBUSD, self._by_vnni), (_PMADDUBSW, self._by_pairs)
        otherwise = self._halves, self._by_halves
        forms, add = next((way for way in ways if self._has(way[0])), otherwise)
        left, right = (
            [_Bytes(words, sign == "s", _greatest(arg)) for words in self._split(side, forms)]
            for side, sign, arg in zip((a, b), op.kind[-2:], op.args, strict=False)
        )
        if op.kind == "dot4_ss" and self._reuse(op, 0, len(left)) > self._reuse(op, 1, len(left)):
            left, right = right, left  # the right side has work of its own, which is shared
        totals = list(map(add, left, right, self._sums.get(c) or map(_Sum, self._split(c, forms))))
        result = self._joined([self._whole(total) for total in totals], c)
        self._sums[result] = totals
        self.code.unbranched = before + _INSTRUCTIONS * len(totals)
        return result

    def _reuse(self, op: Op, side: int, registers: int) -> int:
        """How many products a register of this operand takes part in."""
        assert op.block
        if op.block not in self._uses:
            products = (other for other in op.block.ops if other.kind == "dot4_ss")
            self._uses[op.block] = Counter(arg for other in products for arg in other.args[:2])
        operand = op.args[side]
        return self._uses[op.block][operand] * (registers if operand.kind == "splat" else 1)

    def _by_neon(self, x: _Bytes, y: _Bytes, total: _Sum) -> _Sum:
        """Both sides are signed, or neither is."""

        def add(a: Reg, b: Reg, c: Reg, forms: Forms = _SDOT) -> Reg:
            return self.code.call(forms[c.width][1], c, c, self._as(a, "i8"), self._as(b, "i8"))

        if x.fits_signed and y.fits_signed:
            return total._replace(words=add(x.words, y.words, total.words))
        if x.fits_unsigned and y.fits_unsigned:
            return total._replace(words=add(x.words, y.words, total.words, _UDOT))
        return self._with_flip(x.words, y.words, total, add)

    def _by_vnni(self, x: _Bytes, y: _Bytes, total: _Sum) -> _Sum:
        """The first side is unsigned, and the second signed."""

        def add(a: Reg, b: Reg, c: Reg) -> Reg:
            return self.code.call(_VPDPBUSD[c.width][1], c, c, a, b)

        for first, second in ((x, y), (y, x)):
            if first.fits_unsigned and second.fits_signed:
                return total._replace(words=add(first.words, second.words, total.words))
        if x.signed:
            return self._with_flip(x.words, y.words, total, add)
        return self._with_flip(x.words, y.words, total, lambda a, b, c: add(b, a, c))

    def _with_flip(self, a: Reg, b: Reg, total: _Sum, add: Callable[[Reg, Reg, Reg], Reg]) -> _Sum:
        """Read with the other signedness, a byte whose top bit is flipped is off by that bit."""
        words = add(self.code.binary("xor", a, _TOP_BITS), b, total.words)
        excess = add(a.like(_TOP_BITS), b, total.excess or a.like(0))
        return total._replace(words=words, excess=excess)

    def _by_pairs(self, x: _Bytes, y: _Bytes, total: _Sum) -> _Sum:
        """x86 adds two products of an unsigned and a signed byte in 16 bits, and saturates."""
        code, lanes = self.code, x.words.width

        def pairs(*sides: Reg) -> Reg:
            result = Reg("", "i16", 2 * lanes)
            return code.call(_PMADDUBSW[lanes][1], result, *(self._as(x, "i8") for x in sides))

        for first, second in ((x, y), (y, x)):
            most = 2 * first.greatest * min(second.greatest, 128)
            if first.fits_unsigned and second.fits_signed and most <= _MOST_IN_A_HALF:
                return self._with_halves(total, "add", pairs(first.words, second.words), most)
        if not x.signed:
            return self._by_halves(x, y, total)
        # For a negative b, a * b is |b| * ~a + |b|. Unlike -a, ~a fits for every a.
        a, b = self._as(x.words, "i8"), self._as(y.words, "i8")
        size, negative = code.intrinsic("abs", b, Reg("false", "i1")), code.binary("ashr", b, 7)
        products = pairs(size, code.binary("xor", a, negative))
        total = self._plus(total, self._dot2(products, products.like(1)))
        return self._with_halves(total, "sub", pairs(size, negative), 256)

    def _by_halves(self, x: _Bytes, y: _Bytes, total: _Sum) -> _Sum:
        def spread(side: _Bytes, shift: int) -> Reg:
            top = self.code.binary("shl", self._as(side.words, "i16"), shift)
            return self.code.binary("ashr" if side.signed else "lshr", top, 8)

        for shift in (8, 0):
            total = self._plus(total, self._dot2(spread(x, shift), spread(y, shift)))
        return total

    def _plus(self, total: _Sum, words: Reg) -> _Sum:
        return total._replace(words=self._in_order("add", total.words, words))

    def _in_order(self, opcode: str, total: Reg, term: Reg) -> Reg:
        """Left to itself, LLVM would put off a chain's additions, and spill their terms."""
        words = self._as(self.code.binary(opcode, total, term), "i32")
        return self._as(self.code.opaque(words), term.element)

    def _with_halves(self, total: _Sum, opcode: str, halves: Reg, most: int) -> _Sum:
        if total.most + most > _MOST_IN_A_HALF:
            total = _Sum(self._whole(total))
        halves = self._in_order(opcode, total.halves or halves.like(0), halves)
        return total._replace(halves=halves, most=total.most + most)

    def _whole(self, total: _Sum) -> Reg:
        words, halves = total.words, total.halves
        if halves:
            words = self.code.binary("add", words, self._dot2(halves, halves.like(1)))
        return self.code.binary("sub", words, total.excess) if total.excess else words

    def _dot2(self, a: Reg, b: Reg) -> Reg:
        lanes = a.width * a.bits // 32
        if lanes in self._has(_SMULL):
            return self.code.binary("add", *self._widening_products(a, b))
        if lanes not in self._has(_PMADDWD):
            return self._dot2_by_shifts(self._as(a, "i32"), self._as(b, "i32"))
        halves = self._as(a, "i16"), self._as(b, "i16")
        return self.code.call(_PMADDWD[lanes][1], Reg("", "i32", lanes), *halves)

    def _widening_products(self, a: Reg, b: Reg) -> list[Reg]:
        """Of the words' low halves, and of their high ones."""
        code, sides = self.code, [self._as(x, "i16") for x in (a, b)]
        sides = [code.shuffle(x, x, [0, 2, 4, 6, 1, 3, 5, 7]) for x in sides]
        sides = [self._as(code.opaque(self._as(x, "i32")), "i16") for x in sides]
        return [
            code.call(_SMULL[4][1], Reg("", "i32", 4), *(code.shuffle(x, x, picks) for x in sides))
            for picks in (range(4), range(4, 8))
        ]

    def _dot2_by_shifts(self, a: Reg, b: Reg) -> Reg:
        code, half = self.code, a.bits // 2
        lows = (code.binary("ashr", code.binary("shl", x, half), half) for x in (a, b))
        highs = (code.binary("ashr", x, half) for x in (a, b))
        return code.binary("add", code.binary("mul", *lows), code.binary("mul", *highs))

    def _has(self, forms: Forms) -> list[int]:
        return [n for n, (needs, _) in forms.items() if not self.features.isdisjoint(needs.split())]

    def _as(self, x: Reg, element: str) -> Reg:
        return self.code.regrouped(x, element, max(x.width, 1) * x.bits // int(element[1:]))

    def _split(self, x: Reg, forms: Forms) -> list[Reg]:
        """Into registers of a size that the instruction takes. The last word fills out the last."""
        x = self._as(x, "i32")
        widths = self._has(forms) or [x.width]
        lanes = min((n for n in widths if n >= x.width), default=max(widths))
        if lanes == x.width:
            return [x]
        starts = range(0, x.width, lanes)
        picks = ([min(start + i, x.width - 1) for i in range(lanes)] for start in starts)
        return [self.code.shuffle(x, x, part) for part in picks]

    def _joined(self, parts: list[Reg], like: Reg) -> Reg:
        spare = (1 << (len(parts) - 1).bit_length()) - len(parts)
        whole = self.code.join(parts + parts[:1] * spare)
        if not like.width:
            return self.code.extract(whole, 0)
        fits = whole.width == like.width
        return whole if fits else self.code.shuffle(whole, whole, range(like.width))


def _greatest(op: Op, depth: int = _DEEPEST) -> int:
    """A bound on each byte of an int, which masks and constants give."""
    if not op.dtype.is_int or not depth:
        return 255
    if op.constant is not None:
        return max(int(op.constant % 2**op.dtype.bits).to_bytes(8, "little"))
    if op.kind == "and":
        return min(_greatest(arg, depth - 1) for arg in op.args)
    if op.kind in ("bitcast", "regroup", "splat", "pack", "extract", "permute"):
        return max(_greatest(arg, depth - 1) for arg in op.args)
    if op.kind == "shr_raw" and op.dtype.name == "u8" and op.args[1].constant is not None:
        return 255 >> int(op.args[1].constant)
    return 255
