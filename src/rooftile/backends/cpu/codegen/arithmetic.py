"""Element-wise ops, casts and reductions, on scalars and on vectors of any width."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from rooftile.backends.cpu.codegen.text import Code, Reg, constant, element_of
from rooftile.backends.cpu.machine import Machine
from rooftile.errors import InternalError
from rooftile.ir.nodes import ConstantTable, Op
from rooftile.ir.types import DType, bf16, f16, f32, f64, i32

if TYPE_CHECKING:
    from rooftile.backends.cpu.codegen.byte_products import ByteProducts

# Each has the signed form, then the unsigned one.
_INT_OPCODES = {
    **{kind: (kind, kind) for kind in ("add", "sub", "mul", "and", "or", "xor")},
    "div_trunc": ("sdiv", "udiv"),
    "rem_trunc": ("srem", "urem"),
    "shl_raw": ("shl", "shl"),
    "shr_raw": ("ashr", "lshr"),
}
_FLOAT_OPCODES = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_FLOAT_INTRINSICS = {
    **{kind: kind for kind in ("sqrt", "floor", "ceil", "trunc", "copysign", "fma")},
    "abs": "fabs",
    "rint": "roundeven",
}
_PREDICATES = {
    "eq": {"i": "eq", "u": "eq", "b": "eq", "f": "oeq"},
    "ne": {"i": "ne", "u": "ne", "b": "ne", "f": "une"},
    "lt": {"i": "slt", "u": "ult", "f": "olt"},
    "le": {"i": "sle", "u": "ule", "f": "ole"},
    "in_range": {"i": "ult"},
}
_FALSE = constant(False, "i1")


def native_casts(machine: Machine) -> frozenset[DType]:
    """The narrow floats that the processor converts to and from f32."""
    return frozenset([f16] if machine.features & {"f16c", "neon"} else [])


@dataclass(frozen=True)
class Arithmetic:
    code: Code
    machine: Machine
    fast_math: bool
    # Or LLVM may compute an address that depends on one anew, inside the inner loop.
    hides_quotients: bool = False

    @cached_property
    def _products(self) -> ByteProducts:
        from rooftile.backends.cpu.codegen.byte_products import ByteProducts  # few kernels need it

        return ByteProducts(self.code, self.machine.features)

    def pure(self, op: Op, *args: Reg) -> Reg:
        code, source = self.code, op.args[0].dtype
        match op.kind:
            case "select":
                return code.select(*args)
            case "cast":
                return self.cast(args[0], source, op.dtype)
            case "bitcast":
                return code.convert("bitcast", args[0], element_of(op.dtype))
            case "regroup":
                return code.regrouped(args[0], element_of(op.dtype), op.type.width)
            case "dot4_ss" | "dot4_us" | "dot4_uu":
                return self._products.dot4(op, *args)
            case "add" if op.args[1].kind == "dot2":
                return self._products.add_dot2(*args)
            case "lookup":
                return self._lookup(op.attr, args[0])
            case "splat":
                return code.splat(args[0], op.type.width)
            case "pack":
                return code.pack(args)
            case "extract":
                return code.extract(args[0], op.attr)
            case "permute":
                return code.shuffle(args[0], args[1], op.attr)
            case "reduce":
                return self.reduce(op.attr, source, args[0])
        return self.apply(op.kind, source, *args)

    def _lookup(self, table: ConstantTable, index: Reg) -> Reg:
        code, words = self.code, table.words
        if str(table) not in code.declarations.intrinsics:
            items = ", ".join(f"i32 {word}" for word in words.view("i4").tolist())
            definition = f"@{table} = private constant [{len(words)} x i32] [{items}]"
            code.declarations.intrinsics[str(table)] = definition
        index = code.intrinsic("umin", index, index.like(len(words) - 1))  # a lane may be off
        at = code.offset(Reg(f"@{table}", "ptr"), index, "i32")
        if not index.width:
            return code.load(at, "i32")
        name, every = f"masked.gather.{index.suffix}.{at.suffix}", constant(True, "i1", index.width)
        return code.call(name, index, at, every, index.like(0))

    def apply(self, kind: str, dtype: DType, *args: Reg) -> Reg:
        if kind in _PREDICATES:
            return self.code.compare(_PREDICATES[kind][dtype.kind], *args)
        result = self._float(kind, *args) if dtype.is_float else self._int(kind, dtype, *args)
        if result is None:
            raise InternalError(f"`{kind}` of {dtype} reached the CPU emitter")
        return result

    def _int(self, kind: str, dtype: DType, a: Reg, *rest: Reg) -> Reg | None:
        code, signed = self.code, dtype.kind == "i"
        if kind in _INT_OPCODES:
            result = code.binary(_INT_OPCODES[kind][not signed], a, *rest)
            if kind.endswith("_raw") and rest[0].name.startswith("%"):
                # A lane that is off may shift too far, and its poison must not reach a mask.
                return code.value(f"freeze {result}", a.element, a.width)
            if kind.endswith("_trunc") and self.hides_quotients and a.type in ("i32", "i64"):
                return code.opaque(result) if rest[0].name.startswith("%") else result
            return result
        match kind:
            case "neg":
                return code.binary("sub", a.like(0), a)
            case "not":
                return code.invert(a)
            case "abs":
                return code.intrinsic("abs", a, _FALSE) if signed else a
            case "min" | "max":
                return code.intrinsic(("s" if signed else "u") + kind, a, *rest)
            case "popcount":
                return code.intrinsic("ctpop", a)
            case "clz":
                return code.intrinsic("ctlz", a, _FALSE)
            case "mul_hi":
                x, y = (code.resize(side, f"i{2 * a.bits}", signed) for side in (a, *rest))
                return code.resize(code.binary("lshr", code.binary("mul", x, y), a.bits), a.element)
            case "dot2":
                return self._products.dot2(a, *rest)
        return None

    def _float(self, kind: str, a: Reg, *rest: Reg) -> Reg | None:
        code = self.code
        if kind in _FLOAT_OPCODES:
            # Never `reassoc`: inlined math functions depend on the order of their roundings.
            flags = " contract arcp nsz" if self.fast_math else ""
            return code.binary(_FLOAT_OPCODES[kind] + flags, a, *rest)
        if kind in _FLOAT_INTRINSICS:
            return code.intrinsic(_FLOAT_INTRINSICS[kind], a, *rest)
        if kind == "neg":
            return code.value(f"fneg {a}", a.element, a.width)
        if kind not in ("min", "max"):
            return None
        if not self.machine.is_x86:
            return code.intrinsic(f"{kind}imum", a, *rest)
        # x86's instruction gives its second operand if either is NaN, so only the first needs a
        # test. A constant goes first, where that test folds away.
        a, b = (a, rest[0]) if rest[0].name.startswith("%") else (rest[0], a)
        best = code.select(code.compare("olt" if kind == "min" else "ogt", a, b), a, b)
        return code.select(code.compare("uno", a, a), a, best)

    def reduce(self, kind: str, dtype: DType, vector: Reg) -> Reg:
        code = self.code
        if dtype.kind == "b":
            return code.all(vector) if kind == "and" else code.any(vector)
        odd = []
        while vector.width > 1:
            if vector.width % 2:
                odd.append(code.extract(vector, vector.width - 1))
            vector = self.apply(kind, dtype, *code.halves(vector))
        total = code.extract(vector, 0)
        for item in odd:
            total = self.apply(kind, dtype, total, item)
        return total

    def cast(self, a: Reg, source: DType, to: DType) -> Reg:
        code = self.code
        if source is to:
            return a
        if source.is_narrow_float:
            return self.cast(self._widen(a, source), f32, to)
        if to.is_narrow_float:
            return self._narrow(self.cast(a, source, f32), to)
        if to.kind == "b":
            return code.compare("une" if source.is_float else "ne", a, 0)
        if source.is_float and to.is_float:
            return code.convert("fpext" if to is f64 else "fptrunc", a, element_of(to))
        if source.is_float:
            return self._float_to_int(a, to)
        if to.is_float:
            return self._int_to_float(a, source, to)
        return code.resize(a, element_of(to), source.kind == "i")

    def _widen(self, a: Reg, source: DType) -> Reg:
        code = self.code
        if source is bf16:
            return code.convert("bitcast", code.binary("shl", code.resize(a, "i32"), 16), "float")
        return code.convert("fpext", code.convert("bitcast", a, "half"), "float")

    def _narrow(self, a: Reg, to: DType) -> Reg:
        code = self.code
        if to is f16:
            return code.as_int(code.convert("fptrunc", a, "half"))
        bits = code.as_int(a)
        odd = code.binary("and", code.binary("lshr", bits, 16), 1)
        rounded = code.binary("add", code.binary("add", bits, 0x7FFF), odd)
        kept = code.select(code.compare("uno", a, a), bits.like(0x7FC00000), rounded)
        return code.resize(code.binary("lshr", kept, 16), "i16")

    def _lacks_wide_conversions(self, a: Reg, int_type: DType) -> bool:
        """Before AVX-512, x86 converts 64-bit ints one lane at a time."""
        old = self.machine.is_x86 and self.machine.vector_bytes < 64
        return old and a.width > 0 and int_type.bits == 64

    def _int_to_float(self, a: Reg, source: DType, to: DType) -> Reg:
        code, element = self.code, element_of(to)

        def general() -> Reg:
            return code.convert("sitofp" if source.kind == "i" else "uitofp", a, element)

        if not self._lacks_wide_conversions(a, source):
            return general()
        biased = code.binary("add", a, 2**31) if source.kind == "i" else a
        excess = code.binary("lshr", biased, 32 if source.kind == "i" else 31)
        small = code.all(code.compare("eq", excess, 0))
        return code.choose(small, lambda: self.cast(code.resize(a, "i32"), i32, to), general)

    def _float_to_int(self, a: Reg, to: DType) -> Reg:
        code, element = self.code, element_of(to)
        opcode = "fptosi" if to.kind == "i" else "fptoui"
        if not self.machine.is_x86:
            result = Reg("", element, a.width)
            return code.call(f"{opcode}.sat.{result.suffix}.{a.suffix}", result, a)

        def saturate() -> Reg:  # by hand, since LLVM's intrinsic leaves the vector unit
            least, greatest = to.bounds
            result = code.convert(opcode, a, element)
            result = code.select(
                code.compare("oge", a, greatest + 1), result.like(greatest), result
            )
            result = code.select(code.compare("ole", a, least), result.like(least), result)
            return code.select(code.compare("uno", a, a), result.like(0), result)

        if to.kind == "u" or not self._lacks_wide_conversions(a, to):
            return saturate()
        small = code.all(code.compare("olt", code.intrinsic("fabs", a), 2**31))
        return code.choose(
            small, lambda: code.resize(code.convert("fptosi", a, "i32"), element, True), saturate
        )
