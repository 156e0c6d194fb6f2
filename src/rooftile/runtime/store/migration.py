"""Turns the entries of format 1 into those of format 2.

Format 1 filed a result under its function's module and its parameters' names, and held the key
as text. The tables here describe the last release that wrote it, and so they never change.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from rooftile.runtime.store.entry import Entry
from rooftile.runtime.store.keys import (
    QUOTED,
    WITHHELD,
    Address,
    digest,
    label,
    numbers_only,
    unqualified,
)

# Each op's function, its id, and its parameters.
_OPS = {
    "ops._attention.tuned.attention": ("ops.attention", "q k v mask out scale causal"),
    "ops._conv.depthwise.depthwise_conv": (
        "ops.conv.depthwise",
        "x weight bias out window channels_last",
    ),
    "ops._conv.implicit.implicit_matmul": (
        "ops.conv.implicit",
        "x rows weights c bias sizes window channels_last by_tap",
    ),
    "ops._cumsum.tuned_cumsum": ("ops.cumsum", "x out"),
    "ops._gelu.tuned_gelu": ("ops.gelu", "x out approximate"),
    "ops._matmul.tuned.matmul": ("ops.matmul", "a b c bias epilogue"),
    "ops._matmul.tuned.matrix_matmul": ("ops.matmul.matrix", "a b c bias epilogue fit"),
    "ops._quantization._tuned_dequantize": ("ops.dequantize", "x q"),
    "ops._quantization._tuned_quantize": ("ops.quantize", "x q"),
    "ops._random.tuned_draw": ("ops.random", "out key name"),
    "ops._reductions.tuned_reduction": ("ops.reduce", "x out how"),
    "ops._rows.tuned_norm": ("ops.norm", "x weight bias out eps centred"),
    "ops._rows.tuned_softmax": ("ops.softmax", "x out log"),
    "ops._topk.tuned_topk": ("ops.topk", "x values indices"),
    "torch._gradients.tuned_norm_gradient": (
        "ops.norm.gradient",
        "x grad out shares weight eps centred",
    ),
    "torch._gradients.tuned_softmax_gradient": ("ops.softmax.gradient", "x grad out log"),
}
_BY_GROUP = {
    f"{path.rpartition('.')[2]} {digest(f'rooftile.{path}')}": op for path, op in _OPS.items()
}
_KEPT = ("fingerprint", "configs", "kernels", "checked", "repeatable")


def migrated(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Code is left out: only the release that compiled it could find it."""
    for entry in filter(Entry.is_intact, entries):
        if entry.kind == "ceiling":
            yield entry
        elif entry.kind == "tuning":
            with suppress(KeyError, TypeError, ValueError):  # format 1 took it for a miss too
                yield _result(entry, json.loads(entry.value))


def _result(entry: Entry, old: dict[str, Any]) -> Entry:
    old = {"checked": [], "repeatable": False, **old}  # the earliest results lack these
    record, key = old["record"], old["key"]
    candidates, text, kind = record["candidates"], key["text"], key["kind"]
    ranked = [n for n, c in enumerate(candidates) if c["fate"] in ("winner", "slower", "dropped")]
    ranked.sort(key=lambda n: (candidates[n]["fate"] != "winner", candidates[n]["best"]))
    barred = [n for n, c in enumerate(candidates) if c["fate"] in ("wrong", "failed")]
    if op := _BY_GROUP.get(entry.group):
        group = function = op[0]
        text, kind = (_by_position(each, op[1].split()) for each in (text, kind))
        names = [_op_config_name(candidate["config"]) for candidate in candidates]
    else:
        group, function = entry.group, record["function"]
        known = dict(zip(ranked + barred, old["ranking"] + old["barred"], strict=True))
        names = [known.get(n, "") for n in range(len(candidates))]
    shown = label(function, text)
    value: dict[str, Any] = {name: old[name] for name in _KEPT} | {
        "sizes": key["sizes"],
        "tuned_call": old["witness"],
        "names": names,
        "ranking": [names[n] for n in ranked],
        "barred": [names[n] for n in barred],
        "written": None,
        "updated": [],
        "checks": {},
        "short": False,
        "record": record
        | {
            "key": shown,
            "winner": numbers_only(record["winner"]),
            "candidates": list(map(_candidate, candidates)),
            "loaded": False,
        },
    }
    address = Address.of(entry.device, group, text, kind, key["sizes"])
    row_key = address.row_key(old["fingerprint"] or entry.key)
    moved = entry._replace(key=row_key, group=group, label=shown, value=json.dumps(value).encode())
    return moved.signed()


def _candidate(old: dict[str, Any]) -> dict[str, Any]:
    reason = old["reason"] if old["fate"] == "dropped" else old["reason"] and WITHHELD
    return old | {"config": numbers_only(old["config"]), "reason": reason}


def _by_position(text: str, parameters: list[str]) -> str:
    parts = []
    for part in _parts(text):
        name = re.split(r"\W", part, maxsplit=1)[0]
        if part != f"{name}: NoneType":
            parts.append(f"#{parameters.index(name)}{unqualified(part.removeprefix(name))}")
    return ", ".join(parts)


def _parts(text: str) -> Iterator[str]:
    """Split at the commas that no quotes or brackets enclose."""
    depth = start = 0
    for token in re.finditer(rf"{QUOTED}|[][(){{}}]|, ", text):
        depth += (token[0] in "[({") - (token[0] in "])}")
        if token[0] == ", " and not depth:
            yield text[start : token.start()]
            start = token.end()
    yield text[start:]


def _op_config_name(config: dict[str, Any]) -> str:
    values = (unqualified(str(value)) for value in config.values())
    return digest(", ".join(f"#{n}={value}" for n, value in enumerate(values)), "1")
