"""A profile as a table and as a Chrome trace."""

from __future__ import annotations

import html
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from rooftile.errors import Error
from rooftile.tune.profile.timed import TimedCall, TimedLaunch
from rooftile.tune.record import show_seconds

_HEADINGS = ("name", "device", "calls", "total", "mean", "GFLOP/s", "GB/s", "roofline", "bound")


@dataclass
class Row:
    """The calls of one tuned function that did the same work, or the launches of one kernel."""

    name: str
    device: str
    call: TimedCall | None  # any one of them
    count: int = 0
    seconds: float = 0.0
    _seen: set[TimedCall] = field(default_factory=set)

    def add(self, launch: TimedLaunch) -> None:
        if launch._call is None:
            self.count += 1
            self.seconds += launch.seconds
        elif launch._call not in self._seen:
            self._seen.add(launch._call)
            self.count += 1
            self.seconds += launch._call.seconds

    def rate(self, amount: float) -> float:
        return amount * self.count / self.seconds if self.seconds else 0.0

    @property
    def share(self) -> float | None:
        if self.call is None or (roof := self.call.roof) is None:
            return None
        return self.rate(max(roof.compute_seconds, roof.memory_seconds))


def summarize(launches: Sequence[TimedLaunch]) -> list[Row]:
    """Longest first."""
    rows: dict[tuple[Any, ...], Row] = {}
    for launch in launches:
        call = launch._call
        name = launch.function or launch.name
        key = (name, launch.device, call and (call.work, call.threads))
        rows.setdefault(key, Row(name, launch.device, call)).add(launch)
    return sorted(rows.values(), key=lambda row: -row.seconds)


def _cells(row: Row) -> list[str]:
    cells = [row.name, row.device, str(row.count), show_seconds(row.seconds)]
    cells.append(show_seconds(row.seconds / row.count))
    if row.call and (work := row.call.work) and row.share is not None:
        cells += [f"{row.rate(amount) / 1e9:.1f}" for amount in (work.flops, work.bytes)]
        cells += [f"{row.share:.0%}", row.call.bound or ""]
    return cells + [""] * (len(_HEADINGS) - len(cells))


def text_table(launches: Sequence[TimedLaunch]) -> str:
    if not launches:
        return "no launches"
    lines = [_HEADINGS, *map(_cells, summarize(launches))]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    sides = "<<>>>>>><"
    return "\n".join(
        "  ".join(f"{c:{s}{w}}" for c, s, w in zip(line, sides, widths, strict=True)).rstrip()
        for line in lines
    )


def html_table(launches: Sequence[TimedLaunch]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(c)}</{tag}>" for c in cells) + "</tr>"

    body = "".join(line("td", _cells(row)) for row in summarize(launches))
    return f"<table>{line('th', _HEADINGS)}{body}</table>"


def chrome_trace(launches: Sequence[TimedLaunch]) -> str:
    tracks = {name: i for i, name in enumerate(dict.fromkeys(each.device for each in launches))}
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "thread_name", "pid": 0, "tid": track, "args": {"name": device}}
        for device, track in tracks.items()
    ]
    for launch in launches:
        known = {"function": launch.function, "share": launch.share, "bound": launch.bound}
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
