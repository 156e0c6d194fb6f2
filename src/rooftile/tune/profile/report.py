"""A profile as a table and as a Chrome trace."""

from __future__ import annotations

import html
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from rooftile.errors import Error
from rooftile.tune.profile.timed import TimedCall, TimedLaunch
from rooftile.tune.record import show_seconds
from rooftile.tune.work import Work

_HEADINGS = ("name", "device", "calls", "total", "mean", "GFLOP/s", "GB/s", "roofline", "bound")
_ESTIMATE = "~ is an estimate: the kernel's code and sizes alone do not decide its work"


class Placed(NamedTuple):
    """Where a row stands on the roofline. Rates are per second."""

    flop_rate: float
    byte_rate: float
    share: float
    longest: TimedCall  # whose ceilings stand for those of the others
    estimated: bool


@dataclass
class Row:
    """The calls of a tuned function that stated the same work, or the launches of one kernel."""

    name: str
    device: str
    calls: list[TimedCall]

    @property
    def seconds(self) -> float:
        return sum(call.seconds for call in self.calls)

    @cached_property
    def placed(self) -> Placed | None:
        """None unless every call has a roofline."""
        known = [(call.work, call.roof) for call in self.calls if call.work and call.roof]
        if len(known) < len(self.calls) or not self.seconds:
            return None
        flops, moved = sum(work.flops for work, _ in known), sum(work.bytes for work, _ in known)
        longest = max(self.calls, key=lambda call: call.seconds)
        share = sum(roof.seconds for _, roof in known) / self.seconds
        estimated = any(call.estimated for call in self.calls)
        return Placed(flops / self.seconds, moved / self.seconds, share, longest, estimated)


def summarize(launches: Sequence[TimedLaunch]) -> list[Row]:
    """Longest first."""
    groups: dict[tuple[str, str, Work | None, int | None], dict[TimedCall, None]] = {}
    for launch in launches:
        call = launch._call
        key = launch.function or launch.name, launch.device, call.stated, call.threads
        groups.setdefault(key, {})[call] = None
    rows = (Row(name, device, [*calls]) for (name, device, _, _), calls in groups.items())
    return sorted(rows, key=lambda row: -row.seconds)


def _cells(row: Row) -> list[str]:
    cells = [row.name, row.device, str(len(row.calls)), show_seconds(row.seconds)]
    cells.append(show_seconds(row.seconds / len(row.calls)))
    if placed := row.placed:
        about = "~" * placed.estimated
        cells += [f"{about}{rate / 1e9:.1f}" for rate in (placed.flop_rate, placed.byte_rate)]
        cells += [f"{about}{placed.share:.0%}", placed.longest.bound or ""]
    return cells + [""] * (len(_HEADINGS) - len(cells))


def _footnotes(rows: Sequence[Row]) -> list[str]:
    return [_ESTIMATE] * any(row.placed and row.placed.estimated for row in rows)


def text_table(launches: Sequence[TimedLaunch]) -> str:
    if not launches:
        return "no launches"
    rows = summarize(launches)
    lines = [_HEADINGS, *map(_cells, rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    sides = "<<>>>>>><"
    table = (
        "  ".join(f"{c:{s}{w}}" for c, s, w in zip(line, sides, widths, strict=True)).rstrip()
        for line in lines
    )
    return "\n".join([*table, *_footnotes(rows)])


def html_table(launches: Sequence[TimedLaunch]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(c)}</{tag}>" for c in cells) + "</tr>"

    rows = summarize(launches)
    body = "".join(line("td", _cells(row)) for row in rows)
    notes = "".join(f"<p>{html.escape(note)}</p>" for note in _footnotes(rows))
    return f"<table>{line('th', _HEADINGS)}{body}</table>{notes}"


def chrome_trace(launches: Sequence[TimedLaunch]) -> str:
    tracks = {name: i for i, name in enumerate(dict.fromkeys(each.device for each in launches))}
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "thread_name", "pid": 0, "tid": track, "args": {"name": device}}
        for device, track in tracks.items()
    ]
    for launch in launches:
        known = {"function": launch.function, "share": launch.share, "bound": launch.bound}
        known["estimated"] = launch.estimated or None
        events.append(
            {
                "ph": "X",
                "name": launch.name,
                "pid": 0,
                "tid": tracks[launch.device],
                "ts": launch.start * 1e6,
                "dur": launch.seconds * 1e6,
                "args": {name: value for name, value in known.items() if value is not None},
            }
        )
    return json.dumps({"traceEvents": events})


@contextmanager
def saving(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as problem:  # matplotlib's for an unknown suffix
        raise Error(f"can't save {path}: {problem}") from None
