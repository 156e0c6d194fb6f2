"""Dividing a vector of ints, which no SIMD unit has an instruction for."""

from __future__ import annotations

from rooftile.backends.cpu.codegen.text import Code, Reg


def divide(code: Code, kind: str, signed: bool, x: Reg, y: Reg) -> Reg:
    """`div_trunc` or `rem_trunc`. A divisor that all lanes share is given as a scalar."""
    divisors = y if y.width else code.splat(y, x.width)
    if x.bits == 64:
        opcode = ("s" if signed else "u") + kind[:3]

        def narrow() -> Reg:
            low = (code.resize(side, "i32") for side in (x, y))
            return code.resize(divide(code, kind, True, *low), "i64", True)

        # Any i32 may be divided, but only by a positive one.
        moved = code.binary("lshr", code.binary("add", x, 1 << 31), 1) if signed else x
        small = code.compare("ult", code.binary("or", moved, divisors), 1 << 31)
        return code.choose(code.all(small), narrow, lambda: code.binary(opcode, x, divisors))
    if not y.name.startswith("%"):  # LLVM multiplies by a constant itself
        return code.binary(("s" if signed else "u") + kind[:3], x, divisors)
    quotient = _quotient(code, signed, x, y)
    if kind == "div_trunc":
        return quotient
    return code.binary("sub", x, code.binary("mul", quotient, divisors))


def _quotient(code: Code, signed: bool, x: Reg, y: Reg) -> Reg:
    """In floats with 8 or more bits to spare. `x` is first moved a half away from zero, which puts
    the quotient `0.5 / y` or more from any int: far more than two roundings can move it."""
    element, to_float = "double" if x.bits > 16 else "float", "sitofp" if signed else "uitofp"
    a, b = (code.convert(to_float, side, element) for side in (x, y))
    half = code.intrinsic("copysign", a.like(0.5), a) if signed else a.like(0.5)
    a = code.binary("fadd", a, half)
    if y.width:
        real = code.binary("fdiv", a, b)
    else:
        real = code.binary("fmul", a, code.splat(code.binary("fdiv", b.like(1), b), x.width))
    whole = code.convert("fptosi" if signed or x.bits < 32 else "fptoui", real, "i32")
    whole = code.value(f"freeze {whole}", "i32", x.width)  # a lane that is off may overflow
    return code.resize(whole, x.element)
