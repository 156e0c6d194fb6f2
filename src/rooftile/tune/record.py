"""What happened in one tuning, as `explain` gives it: data, text, JSON and HTML."""

from __future__ import annotations

import html
import json
from dataclasses import asdict, dataclass
from enum import Enum
from typing import Any

_STOPS = {
    "bound": "two samples of the winner were under the limit",
    "patience": "too many candidates in a row failed to beat the leader",
    "converged": "the candidates that were left had stopped improving",
    "sample limit": "the candidates that were left had been sampled often enough",
    "only candidate": "no other candidate could run",
    "not tuned": "no search has ended, so this is the first valid config or the best so far",
}
_HEADINGS = ("config", "fate", "best", "roofline", "samples")


def show_seconds(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= 0.9995 * scale:
            return f"{seconds / scale:.{3 if seconds < 999 else 7}g} {unit}"
    return f"{seconds / 1e-9:.3g} ns"


@dataclass(frozen=True)
class Roofline:
    flops: float
    bytes: float
    seconds: float  # the least time that the work can take
    bound_by: str  # "compute" or "memory"
    threshold: float
    launch_overhead: float
    limit: float  # a time at or under this ends the search
    caveat: str  # why the limit could not end the search, or ""


@dataclass(frozen=True)
class Candidate:
    config: dict[str, Any]  # a value that JSON cannot hold is given as text
    fate: str  # "winner", "slower", "dropped", "wrong", "failed", "invalid" or "not tried"
    reason: str
    samples: tuple[float, ...]  # seconds
    best: float | None


@dataclass(frozen=True)
class Record:
    function: str
    device: str
    key: str
    effort: str
    winner: dict[str, Any]  # the config that these arguments run with
    stop_reason: str
    candidates: tuple[Candidate, ...] = ()
    bound: Roofline | None = None
    seconds: float = 0.0  # that the tuning took
    note: str = ""
    loaded: bool = False  # whether other work was taking the processor

    @property
    def best(self) -> float | None:
        """The winner's time in seconds."""
        return next((c.best for c in self.candidates if c.fate == "winner"), None)

    @property
    def share(self) -> float | None:
        """The fraction of the roofline that the winner reached."""
        return self._share(self.best)

    def _share(self, seconds: float | None) -> float | None:
        return self.bound.seconds / seconds if self.bound and seconds else None

    def to_json(self) -> str:
        return json.dumps(self._data(), ensure_ascii=False, indent=2)

    def _data(self) -> dict[str, Any]:
        data = vars(self) | {"best": self.best, "share": self.share}
        data["winner"] = plain_config(self.winner)
        data["candidates"] = [asdict(candidate) for candidate in self.candidates]
        data["bound"] = asdict(self.bound) if self.bound else self._no_bound()
        return data

    @classmethod
    def _from_data(cls, data: dict[str, Any]) -> Record:
        fields = {name: data[name] for name in cls.__dataclass_fields__}
        fields["candidates"] = tuple(
            Candidate(**each | {"samples": tuple(each["samples"])}) for each in data["candidates"]
        )
        fields["bound"] = Roofline(**data["bound"]) if isinstance(data["bound"], dict) else None
        return cls(**fields)

    def _no_bound(self) -> str:
        if self.effort == "full" or self.stop_reason == "not tuned":
            return "off"
        return "none"

    def _facts(self) -> list[tuple[str, str]]:
        facts = [("key", self.key), ("winner", show_config(self.winner))]
        if self.best is not None:
            share = f", {self.share:.0%} of the roofline" if self.share else ""
            facts.append(("time", show_seconds(self.best) + share))
        if bound := self.bound:
            text = f"{show_seconds(bound.seconds)}, {bound.bound_by}-bound; the limit was "
            text += f"{show_seconds(bound.limit)} ({bound.threshold:.0%}, and a launch)"
            facts.append(("roofline", text + (f", unused: {bound.caveat}" if bound.caveat else "")))
        elif self._no_bound() == "off":
            facts.append(("roofline", f"bounds were off at effort {self.effort}"))
        else:
            facts.append(("roofline", "unknown: there is no `work`, or no ceiling for it"))
        facts.append(("stopped", f"{self.stop_reason}: {_STOPS[self.stop_reason]}"))
        if self.candidates:
            tried = sum(candidate.fate != "not tried" for candidate in self.candidates)
            took = f"in {show_seconds(self.seconds)}, at effort {self.effort}"
            facts.append(("tried", f"{tried} of {len(self.candidates)} candidates {took}"))
        if self.loaded:
            facts.append(("load", "the machine was loaded, so this key will be tuned again"))
        return [*facts, ("note", self.note)] if self.note else facts

    def _rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = []
        for candidate in self.candidates:
            share = self._share(candidate.best)
            samples = ", ".join(map(show_seconds, candidate.samples))
            rows.append(
                (
                    show_config(candidate.config),
                    candidate.fate,
                    "" if candidate.best is None else show_seconds(candidate.best),
                    f"{share:.0%}" if share else "",
                    "; ".join(filter(None, (samples, first_line(candidate.reason)))),
                )
            )
        if not self.candidates:
            return []
        kept = [n for n, heading in enumerate(_HEADINGS) if self.bound or heading != "roofline"]
        return [tuple(row[n] for n in kept) for row in (_HEADINGS, *rows)]

    def __str__(self) -> str:
        lines = [f"{self.function} on {self.device}"]
        lines += [f"  {name:9} {text}" for name, text in self._facts()]
        if rows := self._rows():
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            lines += ["", *("  " + "  ".join(map(str.ljust, row, widths)) for row in rows)]
        return "\n".join(line.rstrip() for line in lines)

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        def cells(tag: str, *texts: str) -> str:
            return "".join(
                f'<{tag} style="text-align:left">{html.escape(text)}</{tag}>' for text in texts
            )

        title = html.escape(f"{self.function} on {self.device}")
        facts = "".join(f"<tr>{cells('th', k)}{cells('td', v)}</tr>" for k, v in self._facts())
        rows = "".join(
            f"<tr>{cells('th' if n == 0 or row[1] == 'winner' else 'td', *row)}</tr>"
            for n, row in enumerate(self._rows())
        )
        return f"<div><h4>{title}</h4><table>{facts}</table><table>{rows}</table></div>"


def first_line(text: str) -> str:
    return text.strip().partition("\n")[0]


def _plain(value: Any) -> Any:
    if type(value) in (type(None), bool, int, str) or (type(value) is float and value - value == 0):
        return value
    if isinstance(value, Enum):
        return value.name
    return getattr(value, "__name__", None) or " ".join(str(value).split())


def plain_config(config: dict[str, Any]) -> dict[str, Any]:
    return {name: _plain(value) for name, value in config.items()}


def show_config(config: dict[str, Any]) -> str:
    return " ".join(f"{name}={_plain(value)}" for name, value in config.items()) or "(defaults)"
