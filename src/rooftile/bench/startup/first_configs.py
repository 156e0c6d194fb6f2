"""How close an op's first config comes to the winner of a full search, on random shapes."""

from __future__ import annotations

import math
import random
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import rooftile as rt
from rooftile import ops
from rooftile.bench.matmul_cases import MatmulCase, Matrix
from rooftile.bench.suite import SPREAD, Column, Request, ResultTable
from rooftile.bench.timing import Contender, Ratio, compare
from rooftile.errors import Error
from rooftile.tune.record import show_config

SHAPES = 30  # of each op
_LEAST_FLOPS, _MOST_FLOPS = 1e6, 4e9

_SHAPE_COLUMNS = (
    Column("shape", "{case}"),
    Column("speed", "{speed:.2f}"),
    SPREAD,
    Column("winner, if another", "{winner}"),
)
_OP_COLUMNS = (
    Column("op", "{op}"),
    Column("shapes", "{shapes}"),
    Column("first won", "{first_won}"),
    Column("geometric mean", "{mean:.2f}"),
    Column("least", "{least:.2f}"),
)


class RandomCall(NamedTuple):
    name: str
    flops: int
    operands: Callable[[], tuple[Matrix, ...]]
    options: dict[str, Any]


def _size(draw: random.Random, least: int, most: int) -> int:
    """Evenly over the octaves. Half of the larger sizes are multiples of 16, as in models."""
    size = round(math.exp(draw.uniform(math.log(least), math.log(most))))
    return size // 16 * 16 if size >= 16 and draw.random() < 0.5 else size


def _normal(*shape: int) -> Matrix:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _matmul(draw: random.Random) -> RandomCall:
    sizes = _size(draw, 1, 4096), _size(draw, 16, 4096), _size(draw, 16, 4096)
    batch = _size(draw, 2, 128) if draw.random() < 0.2 else 0
    case = MatmulCase(*sizes, batch, draw.choice(["", "", "", "B", "B", "A"]))
    fits = (batch or 1) * sizes[1] * sizes[2] <= 1 << 24
    return RandomCall(case.name, case.flops * fits, case.operands, {})


def _conv(draw: random.Random) -> RandomCall:
    images, side = draw.choice([1, 1, 2, 4, 8]), _size(draw, 7, 128)
    channels, outputs = _size(draw, 3, 512), _size(draw, 16, 512)
    taps, stride, last = draw.choice([1, 3, 3, 5]), draw.choice([1, 1, 2]), draw.random() < 0.5

    def operands() -> tuple[Matrix, ...]:
        shapes = (images, channels, side), (outputs, channels, taps)
        if last:
            return tuple(_normal(n, s, s, c).transpose(0, 3, 1, 2) for n, c, s in shapes)
        return tuple(_normal(n, c, s, s) for n, c, s in shapes)

    name = f"{images} of {channels}x{side}x{side} to {outputs}, {taps}x{taps}/{stride}"
    flops = 2 * images * rt.cdiv(side, stride) ** 2 * channels * outputs * taps**2
    options = {"stride": stride, "padding": taps // 2}
    return RandomCall(name + ", channels last" * last, flops, operands, options)


def _attention(draw: random.Random) -> RandomCall:
    heads, keys, d = _size(draw, 1, 32), _size(draw, 32, 4096), draw.choice([32, 64, 64, 128])
    queries = keys if draw.random() < 0.6 else _size(draw, 1, keys)
    causal = queries == keys and draw.random() < 0.5

    def operands() -> tuple[Matrix, ...]:
        return tuple(_normal(heads, tokens, d) for tokens in (queries, keys, keys))

    name = f"{heads} of {queries}x{keys}x{d}" + ", causal" * causal
    return RandomCall(name, 4 * heads * queries * keys * d, operands, {"causal": causal})


DRAWS = {"matmul": _matmul, "conv": _conv, "attention": _attention}


def random_calls(op: str, count: int, seed: int = 0) -> list[RandomCall]:
    draw, found = random.Random(seed), list[RandomCall]()
    while len(found) < count:
        if _LEAST_FLOPS <= (call := DRAWS[op](draw)).flops <= _MOST_FLOPS:
            found.append(call)
    return found


def _rematch(op: str, call: RandomCall, untuned: str, tuned: str) -> dict[str, Any]:
    """The two are timed again, by turns: a winner's own samples are the luckiest of many."""
    function, operands = getattr(ops, op), call.operands()
    run = partial(function, *operands, **call.options)
    first = Contender(run, partial(rt.settings, cache_dir=untuned, tune_effort="off"))
    winner = Contender(run, partial(rt.settings, cache_dir=tuned, tune_effort="full"))
    configs, results = [], []
    for contender in (first, winner):
        with contender.within():
            results.append(run())
            configs.append(show_config(function.explain(*operands, **call.options).winner))
    if not np.abs(results[0] - results[1]).max() <= 1e-4 * np.abs(results[1]).max():
        raise Error(f"{op} of {call.name} has different results under {' and '.join(configs)}")
    same = configs[0] == configs[1]
    both = {"first": first, "winner": winner}
    speed = Ratio(1, 1, 1) if same else compare(both).speedup("first", over="winner")
    return {
        "op": op,
        "case": f"{op} {call.name}",
        "first": configs[0],
        "winner": "" if same else configs[1],
        **dict(zip(("speed", "least", "greatest"), speed, strict=True)),
    }


def tables(request: Request, count: int = SHAPES, seed: int = 0) -> list[ResultTable]:
    """For `count` shapes of each op: a row for each shape, and one for each op."""
    shapes, summaries = [], []
    with tempfile.TemporaryDirectory() as untuned, tempfile.TemporaryDirectory() as tuned:
        for op in (op for op in DRAWS if request.wants(f"first configs of {op}")):
            rows = []
            for call in random_calls(op, count, seed):
                request.progress(f"first config of {op} {call.name}")
                rows.append(_rematch(op, call, untuned, tuned))
            speeds, won = [row["speed"] for row in rows], sum(not row["winner"] for row in rows)
            summary = {"mean": statistics.geometric_mean(speeds), "least": min(speeds)}
            summaries.append({"op": op, "shapes": count, "first_won": won, **summary})
            shapes += rows
    title = "The first config's speed over that of the winner at the effort full"
    return [
        ResultTable("first_config_shapes", title, _SHAPE_COLUMNS, shapes),
        ResultTable("first_configs", "The same, over all shapes", _OP_COLUMNS, summaries),
    ]
