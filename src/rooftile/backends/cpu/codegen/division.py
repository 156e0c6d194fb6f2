"""Dividing a vector of ints, which no SIMD unit has an instruction for.

Floats do it, and multiply where all lanes share the divisor. Ints too large for that take turns.
"""

from __future__ import annotations

from rooftile.backends.cpu.codegen.arithmetic import Arithmetic
from rooftile.backends.cpu.codegen.text import Code, Reg, constant
from rooftile.ir.types import f64

_SMALL = 1 << 48  # an f64 has bits to spare for ints of less magnitude
_PIVOT = 1.5 * 2**52  # around it, consecutive f64s are consecutive ints
_PIVOT_BITS = 0x4338 << 48


def divide(arithmetic: Arithmetic, kind: str, signed: bool, x: Reg, y: Reg) -> Reg:
    """`div_trunc` or `rem_trunc`. A divisor that all lanes share is given as a scalar."""
    code, opcode = arithmetic.code, ("s" if signed else "u") + kind[:3]
    divisors = y if y.width else code.splat(y, x.width)
    if x.bits == 64:
        moved = code.binary("lshr", code.binary("add", x, _SMALL), 1) if signed else x
        small = code.all(code.compare("ult", code.binary("or", moved, divisors), _SMALL))
        return code.choose(
            small, lambda: _in_f64(arithmetic, kind, x, y), lambda: _in_turn(code, opcode, x, y)
        )
    if not y.name.startswith("%"):  # LLVM multiplies by a constant itself
        return code.binary(opcode, x, divisors)
    element, to_float = "double" if x.bits > 16 else "float", "sitofp" if signed else "uitofp"
    real = _quotient(code, signed, *(code.convert(to_float, side, element) for side in (x, y)))
    whole = code.convert("fptosi" if signed or x.bits < 32 else "fptoui", real, "i32")
    whole = code.value(f"freeze {whole}", "i32", x.width)  # a lane that is off may overflow
    quotient = code.resize(whole, x.element)
    if kind == "div_trunc":
        return quotient
    return code.binary("sub", x, code.binary("mul", quotient, divisors))


def _quotient(code: Code, signed: bool, a: Reg, b: Reg) -> Reg:
    """Of ints, in floats with 4 or more bits to spare. `a` is first moved a half away from zero,
    which puts the quotient `0.5 / b` or more from any int: more than two roundings can move it."""
    half = code.intrinsic("copysign", a.like(0.5), a) if signed else a.like(0.5)
    a = code.binary("fadd", a, half)
    if b.width:
        return code.binary("fdiv", a, b)
    return code.binary("fmul", a, code.splat(code.binary("fdiv", b.like(1), b), a.width))


def _in_f64(arithmetic: Arithmetic, kind: str, x: Reg, y: Reg) -> Reg:
    code = arithmetic.code

    def to_float(ints: Reg) -> Reg:
        moved = code.convert("bitcast", code.binary("add", ints, _PIVOT_BITS), "double")
        return code.binary("fsub", moved, moved.like(_PIVOT))

    a, b = to_float(x), to_float(y)
    result = arithmetic.apply("trunc", f64, _quotient(code, True, a, b))
    if kind == "rem_trunc":
        product = code.binary("fmul", result, b if b.width else code.splat(b, a.width))
        result = code.binary("fsub", a, product)
    moved = code.binary("fadd", result, result.like(_PIVOT))
    return code.binary("sub", code.as_int(moved), _PIVOT_BITS)


def _in_turn(code: Code, opcode: str, x: Reg, y: Reg) -> Reg:
    """By a call, since LLVM is slow to compile a division for each lane."""
    name = f"@{opcode}.{x.suffix}.{y.suffix}"
    if name not in code.declarations.intrinsics:
        body = Code(code.declarations)
        _divide_each(body, opcode, x.width, shared=not y.width)
        heading = f"internal void {name}(ptr %lanes, ptr %divisors) noinline"
        code.declarations.intrinsics[name] = body.function(heading)
    lanes = code.variable(x)
    code.do(f"call void {name}({lanes}, {code.variable(y)})")
    return code.load(lanes, "i64", x.width)


def _divide_each(code: Code, opcode: str, width: int, shared: bool) -> None:
    lanes, divisors = Reg("%lanes", "ptr"), Reg("%divisors", "ptr")

    def magnitude(value: Reg) -> Reg:
        return code.intrinsic("abs", value, constant(False, "i1")) if opcode[0] == "s" else value

    y = code.load(divisors, "i64")
    if shared:
        size = magnitude(y)
        inverse = code.resize(code.binary("udiv", constant(-1), size), "i128")
    with code.count(constant(0), constant(width)) as lane:
        x = code.load(at := code.offset(lanes, lane, "i64"), "i64")
        if shared:
            # The product's high half is the quotient, or one less.
            product = code.binary("mul", code.resize(magnitude(x), "i128"), inverse)
            quotient = code.resize(code.binary("lshr", product, 64), "i64")
            rest = code.binary("sub", magnitude(x), code.binary("mul", quotient, size))
            short = code.compare("uge", rest, size)
            if opcode.endswith("div"):
                result = code.binary("add", quotient, code.resize(short, "i64"))
            else:
                result = code.select(short, code.binary("sub", rest, size), rest)
            if opcode[0] == "s":
                sign = code.binary("xor", x, y) if opcode == "sdiv" else x
                negated = code.binary("sub", constant(0), result)
                result = code.select(code.compare("slt", sign, 0), negated, result)
        else:
            result = code.binary(opcode, x, code.load(code.offset(divisors, lane, "i64"), "i64"))
        code.store(result, at)
    code.do("ret void")
