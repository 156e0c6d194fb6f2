"""Random expressions of a wanted type, which mean the same in a kernel and in CPython.

None is a fault: a weak int always fits the type that it meets, no weak number is divided by zero,
and both sides of a merge have one type. `python_numbers.py` makes the others.
"""

from dataclasses import dataclass, field
from itertools import product

import numpy as np

from tests.differential.oracle import NUMPY_TYPES

WEAK_LIMIT = 100  # a weak int variable stays within this of 0
MAX_UNITS = 96


@dataclass(frozen=True)
class Expr:
    text: str
    bounds: tuple[int, int] | None = None  # of a weak int

    def __str__(self):
        return self.text


@dataclass(frozen=True)
class Helper:
    name: str
    takes: tuple[str, ...]
    gives: tuple[str, ...]
    yields: bool


@dataclass(frozen=True)
class Scope:
    variables: dict[str, str] = field(default_factory=dict)  # their types, by name
    frozen: frozenset[str] = frozenset()  # those not to assign: they count a `while` loop
    tensors: tuple[str, ...] = ()  # the types T with an input x_T and an output y_T
    in_loop: bool = False
    function: Helper | None = None

    def named(self, type):
        return [name for name, its in self.variables.items() if its == type]


def is_int(type):
    return type[0] in "iu"


def is_weak(type):
    return type in ("int", "float")


def _sample(type):
    return {"int": 1, "float": 1.0, "bool": np.True_}.get(type) or NUMPY_TYPES[type](1)


def _operand_types(types, function):
    """For each type, the pairs of operand types that give it. NumPy is asked."""
    names = {numpy_type: name for name, numpy_type in NUMPY_TYPES.items()}
    pairs = {}
    for a, b in product([*types, "int", "float", "bool"], repeat=2):
        if a in types or b in types:
            pairs.setdefault(names[type(function(_sample(a), _sample(b)))], []).append((a, b))
    return pairs


class Expressions:
    PASSED = ("log", "i")  # to every helper

    def __init__(self, random, types, wide):
        self.random, self.types, self.wide = random, types, wide
        self.sums = _operand_types(types, lambda a, b: a + b)
        self.quotients = _operand_types(types, lambda a, b: a / b)
        self.helpers = []

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *options):
        return self.random.choice(options)

    def any_type(self):
        return self.pick(*self.types, *self.types, "int", "int", "bool", *["float"] * self.wide)

    def make(self, type, scope, depth):
        if depth <= 0 or self.chance(0.1):
            return self.leaf(type, scope)
        callable = [h for h in self.helpers if h.gives == (type,) and not h.yields]
        if callable and self.chance(0.25):
            call = self.call(self.pick(*callable), scope, depth - 1)
            return Expr(call, (-WEAK_LIMIT, WEAK_LIMIT) if type == "int" else None)
        if self.chance(0.12):
            return self.merge(type, scope, depth - 1)
        if type == "int":
            return self.weak_int(scope, depth - 1)
        form = {"bool": self.boolean, "float": self.weak_float}.get(type)
        form = form or (self.typed_int if is_int(type) else self.typed_float)
        return Expr(form(type, scope, depth - 1))

    def within(self, low, high, scope, depth):
        """A weak int in [low, high]."""
        value = self.make("int", scope, depth)
        if low <= value.bounds[0] and value.bounds[1] <= high:
            return value
        size = min(high - low + 1, self.pick(7, 64, 101))
        start = self.random.randint(max(low, -size), min(high - size + 1, max(low, 0)))
        return Expr(f"({value} % {size}{f' + {start}' * bool(start)})", (start, start + size - 1))

    def value(self, type, scope, depth):
        """What a variable of this type may hold."""
        if type == "int":
            return self.within(-WEAK_LIMIT, WEAK_LIMIT, scope, depth)
        return self.make(type, scope, depth)

    def meeting(self, type, other, scope, depth):
        """A value that is about to be converted to the type `other`."""
        if type == "float" and other in NUMPY_TYPES and not self.wide:
            return self.literal(type)
        if type != "int" or other not in NUMPY_TYPES or not is_int(other):
            return self.make(type, scope, depth)
        limits = np.iinfo(NUMPY_TYPES[other])
        return self.within(int(limits.min), int(limits.max), scope, depth)

    def call(self, helper, scope, depth):
        args = [str(self.value(type, scope, depth)) for type in helper.takes]
        return f"{helper.name}({', '.join([*self.PASSED, *args])})"

    def literal(self, type):
        if type == "bool":
            return Expr(self.pick("True", "False"))
        if is_int(type):
            value = self.pick(0, 1, 2, 3, 5, 7, 31, 100, *[-1, -3, -8] * (type[0] == "i"))
        else:
            value = self.pick(0.0, 0.5, 1.0, -1.5, 3.0, 100.25, *[0.1, -1e-3] * self.wide)
        if not is_weak(type):
            return Expr(f"rt.{type}({value})")
        return Expr(f"({value})" if value < 0 else str(value), (value, value))

    def leaf(self, type, scope):
        names = scope.named(type)
        if type in scope.tensors and self.chance(0.35):
            index = self.pick("i", "i", f"{self.leaf('int', scope)} % len(x_{type})")
            return Expr(self.pick(*[f"x_{type}[{index}]"] * 4, f"y_{type}[i, 0]"))
        if names and self.chance(0.8):
            return Expr(self.pick(*names), (-WEAK_LIMIT, WEAK_LIMIT))
        if is_weak(type) or self.chance(0.2):
            return self.literal(type)
        if type == "bool":
            return Expr(self.comparison(scope, 0))
        return Expr(self.cast(type, scope, 0, self.pick("int", *scope.variables.values())))

    def cast(self, type, scope, depth, source=None):
        source = source or self.any_type()
        if source == "float" and type[0] == "u":  # a negative constant would be refused
            source = "bool"
        return f"rt.{type}({self.meeting(source, type, scope, depth)})"

    def merge(self, type, scope, depth):
        a, b = self.make(type, scope, depth), self.make(type, scope, depth)
        bounds = type == "int" and (min(*a.bounds, *b.bounds), max(*a.bounds, *b.bounds))
        match self.pick("if", "if", "if", "logic", "extreme", "where", "tuple"):
            case "logic":
                return Expr(f"({a} {self.pick('and', 'or')} {b})", bounds)
            case "extreme" if type != "bool":
                return Expr(f"{self.pick('min', 'max')}({a}, {b})", bounds)
            case "where":
                return Expr(f"rt.where({self.make('bool', scope, depth)}, {a}, {b})", bounds)
            case "tuple":
                condition = self.condition(scope, depth)
                c, d = self.leaf("bool", scope), self.leaf("bool", scope)
                return Expr(f"(({a}, {c}) if {condition} else ({b}, {d}))[0]", bounds)
        return Expr(f"({a} if {self.condition(scope, depth)} else {b})", bounds)

    def condition(self, scope, depth):
        if self.chance(0.3):  # sure to differ between lanes
            return (
                f"(i + {self.leaf('int', scope)}) % {self.pick(2, 3, 5)} {self.pick('==', '>')} 0"
            )
        return self.make(self.any_type() if self.chance(0.15) else "bool", scope, depth)

    def comparison(self, scope, depth):
        types = [self.pick(*self.types, "int")]
        for _ in range(self.pick(1, 1, 1, 2)):
            others = [b for pairs in self.sums.values() for a, b in pairs if a == types[-1]]
            if not self.wide:
                others = [b for t in self.types for a, b in self.sums[t] if a == types[-1]]
            types.append(self.pick(*[b for b in others if b not in ("bool", "float")], "int"))
        text = str(self.make(types[0], scope, depth))
        for type in types[1:]:
            text += (
                f" {self.pick('<', '<=', '>', '>=', '==', '!=')} {self.make(type, scope, depth)}"
            )
        return f"({text})"

    def boolean(self, type, scope, depth):
        match self.pick("compare", "compare", "logic", "logic", "not", "bits", "cast"):
            case "logic":
                terms = [str(self.make("bool", scope, depth)) for _ in range(self.pick(2, 2, 3))]
                return f"({self.pick(' and ', ' or ').join(terms)})"
            case "not":
                return f"(not {self.make(self.any_type(), scope, depth)})"
            case "bits":
                a, b = self.make("bool", scope, depth), self.make("bool", scope, depth)
                return f"({a} {self.pick('&', '|', '^')} {b})"
            case "cast":
                return f"bool({self.make(self.any_type(), scope, depth)})"
        return self.comparison(scope, depth)

    def weak_int(self, scope, depth):
        limit = 1 << (30 if self.wide else 14)
        a = self.within(-limit, limit, scope, depth)
        reach = max(map(abs, a.bounds))
        match symbol := self.pick("+", "-", "*", "//", "%", "&", "^", "<<", ">>", "unary", "int"):
            case "unary":
                return Expr(f"{self.pick('(-', '(~', 'abs(')}{a})", (-reach - 1, reach + 1))
            case "int":
                sources = [t for t in self.types if is_int(t) and int(t[1:]) <= 16 + 16 * self.wide]
                source = self.pick("bool", *sources, *sources)
                reach = 1 if source == "bool" else 1 << int(source[1:])
                return Expr(f"int({self.make(source, scope, depth)})", (-reach, reach))
            case "<<" | ">>":
                b = self.within(0, 9, scope, depth)
                return Expr(f"({a} {symbol} {b})", (-reach << 9, reach << 9))
        b = self.within(-limit, limit, scope, depth)
        if symbol in ("+", "-", "*"):
            corners = [eval(f"{x} {symbol} {y}") for x in a.bounds for y in b.bounds]
            return Expr(f"({a} {symbol} {b})", (min(corners), max(corners)))
        reach = 2 * max(reach, *map(abs, b.bounds)) + 1
        if symbol in ("//", "%") and b.bounds[0] <= 0 <= b.bounds[1]:
            b = f"({b} | 1)"
        return Expr(f"({a} {symbol} {b})", (-reach, reach))

    def weak_float(self, type, scope, depth):
        match self.pick("sum", "scale", "ratio", "float"):
            case "sum":
                other = self.make(self.pick("int", "float"), scope, depth)
                return f"({self.make('float', scope, depth)} {self.pick('+', '-')} {other})"
            case "scale":
                return f"({self.make('float', scope, depth)} * {self.pick(0.5, -2.0, 0.1)})"
            case "ratio":
                return f"({self.within(-1000, 1000, scope, depth)} / {self.pick(3, 4, -7)})"
        return f"float({self.make(self.pick(*self.types), scope, depth)})"

    def operands(self, pairs, type, scope, depth):
        a, b = self.pick(*pairs[type]) if self.chance(0.7) else (type, type)
        return self.meeting(a, b, scope, depth), self.meeting(b, a, scope, depth)

    def typed_int(self, type, scope, depth):
        match self.pick(*["binary"] * 6, "cast", "cast", "unary", "shift", "call"):
            case "cast":
                return self.cast(type, scope, depth)
            case "unary":
                a = self.make(type, scope, depth)
                return self.pick(f"(-{a})", f"(~{a})", f"abs({a})", f"({a} ** {self.pick(2, 3)})")
            case "shift":
                count = self.within(0, self.pick(7, 70), scope, depth)
                return f"({self.make(type, scope, depth)} {self.pick('<<', '>>')} {count})"
            case "call":
                a, b = self.operands(self.sums, type, scope, depth)
                return self.pick(
                    f"rt.minimum({a}, {b})", f"rt.maximum({a}, {b})", f"divmod({a}, {b})[1]"
                )
        a, b = self.operands(self.sums, type, scope, depth)
        return f"({a} {self.pick(*'++--**&|^%', '//', '<<', '>>')} {b})"

    def typed_float(self, type, scope, depth):
        match self.pick(*["sum"] * 3, *["product"] * 2, "cast", "unary", "divide", "other"):
            case "cast":
                return self.cast(type, scope, depth)
            case "unary":
                a = self.make(type, scope, depth)
                return f"{self.pick('(-', 'abs(', 'rt.sqrt(', 'rt.ceil(', '(0.5 * ')}{a})"
            case "divide":
                return "({} / {})".format(*self.operands(self.quotients, type, scope, depth))
            case form:
                a, b = self.operands(self.sums, type, scope, depth)
        if form == "sum":
            return f"({a} {self.pick('+', '-')} {b})"
        if form == "product":
            return f"{self.pick('', '', '', 'rt.floor', 'rt.trunc', 'rt.rint')}({a} * {b})"
        # Of 0.0 and -0.0, `minimum` may give either. Adding zero makes them one.
        return self.pick(f"(rt.minimum({a}, {b}) + 0.0)", f"({a} % {b})", f"({a} // {b})")
