"""Seeded random torch programs with views, mutation and fallbacks, beside eager torch.

    python -m tests.torch.compiler.programs FIRST COUNT

Their numbers are small and whole, and their ops exact, so results must be equal to the last bit.
"""

import random
import sys

import torch
import torch.nn.functional as F

from tests.torch.compiler.comparing import assert_same, compiled, left_to_torch, run, twin

TYPES = ["float32"] * 4 + ["float64", "int64", "int32", "uint8", "bool"]
_GREATEST = 2000  # sums of products of these are still exact


def _expression(r, x, y, a):
    """Text that uses the tensors named `x` and `y`. `a` is the first."""
    d, e = (r.randrange(-a.ndim, a.ndim) if a.ndim else 0 for _ in range(2))
    n, keep = r.randint(-3, 3), r.random() < 0.5
    order = tuple(r.sample(range(a.ndim), a.ndim))
    bounds = f"{r.choice(['', 1, -2, -9])}:{r.choice(['', '', -1, 3])}:{r.choice(['', '', 2])}"
    cut = f"[{':, ' * (d % max(a.ndim, 1))}{bounds}]"
    views = [
        *(f"{x}.permute({order})", f"{x}.transpose({d}, {e})", f"{x}{cut}", f"{x}{cut}"),
        *(f"{x}.select({d}, {r.choice([0, 1, -1])})", f"{x}.unsqueeze({d})", f"{x}.squeeze({d})"),
        *(f"{x}.flatten({d})", f"{x}.reshape(2, -1)", f"{x}.unflatten({d}, (-1, 2))"),
        *(f"{x}.expand(2, *{x}.shape)", f"{x}.chunk(2, {d})[-1]", f"{x}.unbind({d})[0]"),
        *(f"{x}.contiguous()", f"{x}.clone()", f"{x}.diagonal(0, {d}, {e})", f"{x}.detach()"),
    ]
    arithmetic = [
        *(f"{x} {sign} {y}" for sign in "+ + - * > == &".split()),
        *(f"{x} {sign} {n or 2}" for sign in "+ * // % <=".split()),
        *(f"{x}.relu()", f"-{x}", f"{x}.abs()", f"{x}.clamp(-2, 3)", f"{x}.tril({n})"),
        *(f"torch.where({x} > 0, {x}, {y})", f"torch.maximum({x}, {y})"),
        *(f"{x}.to(torch.{r.choice(TYPES)})", f"{x} + torch.arange({x}.shape[-1])"),
        *(f"{x} * {x}.shape[{d}]", f"{x}.masked_fill({y} > 1, {n})"),
        f"torch.div({x}, {y}.abs() + 1, rounding_mode='trunc')",
    ]
    others = [
        *(f"{x}.sum({d}, keepdim={keep})", f"{x}.sum(({d}, {e}))", f"{x}.sum()"),
        *(f"{x}.amax({d}, keepdim={keep})", f"{x}.any({d})", f"{x}.argmin({d})"),
        *(f"{x} - {x}.amin({d}, keepdim=True)", f"{x}.cumsum({d})", f"{x}.flip({d})"),
        *(f"torch.cat([{x}, {y}], {d})", f"torch.cat([-{x}{cut}, {x}], {d})"),
        *(f"torch.stack([{x}, {y}], {d})", f"F.pad({x}, ({n}, 1), value=1)"),
        *(f"{x}.roll(1, {d})", f"{x}.repeat(2, *[1] * {x}.ndim)", f"{x}.sort({d})[0]"),
        *(
            f"{x} @ {y}",
            f"{x} @ {y}.mT",
            f"({x} @ {x}.mT + 1).relu()",
            f"{x}.mT @ {y} + {x}[:1, :1]",
        ),
        f"{x}.gather({d}, {x}.long() % {x}.shape[{d}])",
        f"{x}[..., {y}.flatten()[:3].long() % 2 - 1]",
        f"{x} + torch.randint(3, {x}.shape)",
        f"F.max_pool2d({x}, 2, 1, 1)",
        f"F.conv1d({x}, {y}[..., :2], padding=1).relu()",
    ]
    changes = [
        *(f"{x}.add_({y})", f"{x}.mul_(2)", f"{x}{cut}.zero_()", f"{x}.copy_({y}.clone())"),
        *(f"{x}{cut}.sub_(1)", f"{x}.select({d}, 0).fill_({n})", f"{x}.clamp_(-1, 1)"),
    ]
    return r.choice(r.choices([views, arithmetic, others, changes], [3, 3, 3, 1])[0])


def _tensor(r, extents, axes, dtype, order, grad):
    shape = [1 if axis is None else extents[axis] for axis in axes]
    draws = torch.Generator().manual_seed(r.getrandbits(30))
    x = torch.randint(-3, 4, [shape[axis] for axis in order], generator=draws)
    x = x.to(getattr(torch, dtype)).permute([order.index(axis) for axis in range(len(order))])
    return x.requires_grad_(grad and x.is_floating_point())


def _is_sound(names, text):
    """Runs a line, unless eager torch refuses it, leaves it undefined, or would round."""
    x = eval(text, names)
    changes = "_(" in text
    in_range = x.numel() and x.numel() < 5000 and x.ndim < 6 and x.double().abs().max() < _GREATEST
    overlaps = changes and any(
        n > 1 and not step for n, step in zip(x.shape, x.stride(), strict=True)
    )
    return x if in_range and not overlaps else None


def program(seed, length=14):
    """Its text, and some sets of inputs of different sizes."""
    r = random.Random(seed)
    grad, forms = seed % 3 == 2, []
    for _ in range(3):
        axes = [r.choice([axis] * 5 + [None]) for axis in range(r.choice([0, 0, 0, 1, 2]), 3)]
        forms.append((axes, r.choice(TYPES), r.sample(range(len(axes)), len(axes))))
    first = [r.choice([2, 4, 6]), r.choice([3, 4, 18]), r.choice([4, 6, 34])]
    sizes = [first, *([n + 2 * r.randint(0, 3) for n in first] for _ in range(2 * (seed % 2)))]
    inputs = [[_tensor(r, extents, *form, grad) for form in forms] for extents in sizes]
    lines = []

    def replayed(lines, given):
        names = {"torch": torch, "F": F} | {f"t{at}": twin(x) for at, x in enumerate(given)}
        torch.manual_seed(0)
        for at, line in enumerate(lines, len(given)):
            names[f"t{at}"] = x = _is_sound(names, line)
            if x.requires_grad:  # None has no such attribute
                x.sum().backward(retain_graph=True)
        return names

    names = replayed([], inputs[0])
    for _ in range(40 * length):
        count = len(lines) + 3
        x, y = (f"t{max(r.randrange(count), r.randrange(count))}" for _ in range(2))
        line = _expression(r, x, y, names[x])
        memories = {names[name].untyped_storage().data_ptr() for name in (x, y)}
        if "add_" in line and len(memories) == 1:
            continue
        try:
            names, *_ = [replayed([*lines, line], given) for given in inputs]
        except (RuntimeError, IndexError, AttributeError, TypeError, ValueError):
            continue
        lines.append(line)
        if len(lines) == length:
            break
    count = len(lines) + 3
    read = [at for at in range(count) if any(f"t{at}" in line for line in lines)]
    results = [f"t{at}" for at in range(count) if at not in read or r.random() < 0.15]
    body = "".join(f"    t{at} = {line}\n" for at, line in enumerate(lines, 3))
    return f"def f(t0, t1, t2):\n{body}    return {', '.join(results)}\n", inputs


def _differences(function, inputs, compiler):
    torch.compiler.reset()
    ours = compiler(function, dynamic=len(inputs) > 1)
    for given in [*inputs, inputs[0]]:
        found, expected = run(ours, given), run(function, given)
        assert_same((*found[:2], ()), (*expected[:2], ()), rtol=0, atol=0)
        largest = max([1, *(g.abs().nan_to_num().max().item() for g in expected[2])])
        torch.testing.assert_close(found[2], expected[2], rtol=1e-5, atol=1e-5 * largest)
    assert not any("failed with" in why for why in left_to_torch(ours).values()), left_to_torch(
        ours
    )


def check_program(seed):
    """False if torch's own tracing gets this program wrong, so that it shows nothing."""
    text, inputs = program(seed)
    exec(text, names := {"torch": torch, "F": F, "__name__": __name__})
    try:
        _differences(names["f"], inputs, compiled)
    except Exception as error:
        try:
            _differences(
                names["f"], inputs, lambda f, **o: torch.compile(f, backend="aot_eager", **o)
            )
        except Exception:
            return False
        forms = [(tuple(x.shape), x.stride(), x.dtype) for x in inputs[0]]
        raise AssertionError(f"seed {seed}: {str(error)[:700]}\n{text}{forms}") from error
    return True


def main():
    first, count = map(int, sys.argv[1:])
    outcomes = []
    for seed in range(first, first + count):
        try:
            outcomes.append("same" if check_program(seed) else "torch's tracing fails")
        except AssertionError as error:
            outcomes.append("DIFFERENT")
            print(error)
        print(seed, outcomes[-1], flush=True)
    print({outcome: outcomes.count(outcome) for outcome in outcomes})
    sys.exit("DIFFERENT" in outcomes)


if __name__ == "__main__":
    main()
