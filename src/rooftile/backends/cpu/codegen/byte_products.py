"""Dot products of packed bytes and halves, by the best instructions that a processor has."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from rooftile.backends.cpu.codegen.text import Code, Reg
from rooftile.ir.nodes import Op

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

_TOP_BITS = 0x80808080
_HALF_ONES = 0x00010001
_MOST_IN_A_HALF = 2**15 - 1
_DEEPEST = 6  # ops that are searched for a mask


class _Sum(NamedTuple):
    """A sum in parts, so that a chain of products brings them together only once."""

    words: Reg
    halves: Reg | None = None  # two signed 16-bit sums in each word, which are yet to be added
    most: int = 0  # that either of those can be, in magnitude
    excess: Reg | None = None  # which is yet to be subtracted


class ByteProducts:
    """Operands are i32s, or vectors of any number of them."""

    def __init__(self, code: Code, features: frozenset[str]) -> None:
        self.code, self.features = code, features
        self._sums: dict[Reg, _Sum] = {}

    def dot2(self, a: Reg, b: Reg) -> Reg:
        code, half = self.code, a.bits // 2
        if a.bits == 32 and a.width > 1 and self._has(_PMADDWD):
            return self._run(_PMADDWD, "i32", (a, "i16"), (b, "i16"))
        lows = (code.binary("ashr", code.binary("shl", x, half), half) for x in (a, b))
        highs = (code.binary("ashr", x, half) for x in (a, b))
        return code.binary("add", code.binary("mul", *lows), code.binary("mul", *highs))

    def dot4(self, op: Op, a: Reg, b: Reg, c: Reg) -> Reg:
        """Each result is written out whole, and LLVM drops those that only continue a chain."""
        signed = [letter == "s" for letter in op.kind[-2:]]
        x, y = (
            _Bytes(*side) for side in zip((a, b), signed, map(_greatest, op.args), strict=False)
        )
        so_far = self._sums.get(c, _Sum(c))
        if self._has(_SDOT):
            total = self._by_neon(x, y, so_far)
        elif self._has(_VPDPBUSD):
            total = self._by_vnni(x, y, so_far)
        elif self._has(_PMADDUBSW):
            total = self._by_pairs(x, y, so_far)
        else:
            total = self._by_halves(x, y, so_far)
        result = self._without_halves(total).words
        if total.excess:
            result = self.code.binary("sub", result, total.excess)
        self._sums[result] = total
        return result

    def _by_neon(self, x: _Bytes, y: _Bytes, total: _Sum) -> _Sum:
        """Both sides are signed, or neither is."""

        def add(forms: Forms, a: Reg, b: Reg, c: Reg) -> Reg:
            return self._run(forms, "i32", (c, "i32"), (a, "i8"), (b, "i8"))

        if x.fits_signed and y.fits_signed:
            return total._replace(words=add(_SDOT, x.words, y.words, total.words))
        if x.fits_unsigned and y.fits_unsigned:
            return total._replace(words=add(_UDOT, x.words, y.words, total.words))
        return self._with_flip(x.words, y.words, total, lambda a, b, c: add(_SDOT, a, b, c))

    def _by_vnni(self, x: _Bytes, y: _Bytes, total: _Sum) -> _Sum:
        """The first side is unsigned, and the second signed."""

        def add(a: Reg, b: Reg, c: Reg) -> Reg:
            return self._run(_VPDPBUSD, "i32", (c, "i32"), (a, "i32"), (b, "i32"))

        for first, second in ((x, y), (y, x)):
            if first.fits_unsigned and second.fits_signed:
                return total._replace(words=add(first.words, second.words, total.words))
        if x.signed:
            return self._with_flip(x.words, y.words, total, add)
        return self._with_flip(x.words, y.words, total, lambda a, b, c: add(b, a, c))

    def _with_flip(self, a: Reg, b: Reg, total: _Sum, add: Callable[[Reg, Reg, Reg], Reg]) -> _Sum:
        """Read with the other signedness, a byte whose top bit is flipped is off by that bit."""
        words = add(self.code.binary("xor", a, _TOP_BITS), b, total.words)
        return total._replace(
            words=words, excess=add(a.like(_TOP_BITS), b, total.excess or a.like(0))
        )

    def _by_pairs(self, x: _Bytes, y: _Bytes, total: _Sum) -> _Sum:
        """x86 adds two products of an unsigned and a signed byte in 16 bits, and saturates."""
        code = self.code

        def pairs(a: Reg, b: Reg) -> Reg:
            return self._run(_PMADDUBSW, "i16", (a, "i8"), (b, "i8"))

        for first, second in ((x, y), (y, x)):
            most = 2 * first.greatest * min(second.greatest, 128)
            if first.fits_unsigned and second.fits_signed and most <= _MOST_IN_A_HALF:
                return self._with_halves(total, "add", pairs(first.words, second.words), most)
        if not x.signed:
            return self._by_halves(x, y, total)
        # For a negative a, a * b is |a| * ~b + |a|. Unlike -b, ~b fits for every b.
        a = self._as(x.words, "i8")
        size = self._as(code.intrinsic("abs", a, Reg("false", "i1")), "i32", x.words)
        negative = self._as(code.binary("ashr", a, 7), "i32", x.words)
        products = self._widened(pairs(size, code.binary("xor", y.words, negative)))
        total = total._replace(words=code.binary("add", total.words, products))
        return self._with_halves(total, "sub", pairs(size, negative), 256)

    def _by_halves(self, x: _Bytes, y: _Bytes, total: _Sum) -> _Sum:
        code, words = self.code, total.words

        def spread(side: _Bytes, odd: bool) -> Reg:
            halves = self._as(side.words, "i16")
            top = halves if odd else code.binary("shl", halves, 8)
            return self._as(code.binary("ashr" if side.signed else "lshr", top, 8), "i32", words)

        for odd in (False, True):
            words = code.binary("add", words, self.dot2(spread(x, odd), spread(y, odd)))
        return total._replace(words=words)

    def _with_halves(self, total: _Sum, opcode: str, halves: Reg, most: int) -> _Sum:
        if total.most + most > _MOST_IN_A_HALF:
            total = self._without_halves(total)
        sides = (self._as(x, "i16") for x in (total.halves or halves.like(0), halves))
        combined = self._as(self.code.binary(opcode, *sides), "i32", halves)
        return total._replace(halves=combined, most=total.most + most)

    def _without_halves(self, total: _Sum) -> _Sum:
        if total.halves is None:
            return total
        words = self.code.binary("add", total.words, self._widened(total.halves))
        return _Sum(words, excess=total.excess)

    def _widened(self, halves: Reg) -> Reg:
        return self.dot2(halves, halves.like(_HALF_ONES))

    def _has(self, forms: Forms) -> list[int]:
        return [n for n, (needs, _) in forms.items() if not self.features.isdisjoint(needs.split())]

    def _as(self, x: Reg, element: str, like: Reg | None = None) -> Reg:
        """The same bits as other elements: as many as they make, or in the shape of `like`."""
        count = max(x.width, 1) * x.bits // int(element[1:]) if like is None else like.width
        return self.code.regrouped(x, element, count)

    def _run(self, forms: Forms, gives: str, *operands: tuple[Reg, str]) -> Reg:
        """An instruction on each register's worth of words. It sees them as the elements named."""
        code, widths, whole = self.code, self._has(forms), operands[0][0]
        count = max(whole.width, 1)
        lanes = min((n for n in widths if n >= count), default=max(widths))
        vectors = [(code.regrouped(x, "i32", count), element) for x, element in operands]
        result, parts = Reg("", gives, lanes * 32 // int(gives[1:])), []
        for start in range(0, count, lanes):
            picks = [min(start + lane, count - 1) for lane in range(lanes)]
            args = [self._as(code.shuffle(x, x, picks), element) for x, element in vectors]
            parts.append(self._as(code.call(forms[lanes][1], result, *args), "i32"))
        joined = code.join(parts + parts[:1] * ((1 << (len(parts) - 1).bit_length()) - len(parts)))
        return self._as(code.shuffle(joined, joined, range(count)), "i32", whole)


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
