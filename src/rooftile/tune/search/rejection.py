"""How a candidate drops out."""

from __future__ import annotations

from collections.abc import Iterable
from textwrap import indent

from rooftile.errors import InvalidConfig
from rooftile.tune.failures import authors_words, is_shortage
from rooftile.tune.keys.configs import Config
from rooftile.tune.record import show_config


class Rejected(Exception):
    """A candidate is out of the race: its fate is "invalid", "failed" or "wrong".

    One that found no memory is "not tried". `stored` is the reason without the caller's data.
    """

    def __init__(self, fate: str, reason: str, stored: str = "", cause: type = object) -> None:
        super().__init__(reason)
        self.fate, self.stored, self.cause = fate, stored, cause

    @classmethod
    def by(cls, error: Exception) -> Rejected:
        """Of the error it keeps the type: a traceback would keep the candidate's arrays alive."""
        kind = type(error)
        if is_shortage(error):
            return cls("not tried", "there was no memory for it", "", MemoryError)
        if isinstance(error, InvalidConfig):
            return cls("invalid", str(error), authors_words(error), kind)
        stored = f"{kind.__name__}: {authors_words(error)}"
        return cls("failed", f"{kind.__name__}: {error}", stored, kind)


def no_winner(function: str, reasons: Iterable[tuple[Config, str]]) -> str:
    by_reason: dict[str, list[str]] = {}
    for config, reason in reasons:
        by_reason.setdefault(reason, []).append(show_config(config.values))
    lines = [f"no candidate of {function} can run this call:"]
    for reason, configs in by_reason.items():
        lines += [indent(reason, "  "), f"    with {'; '.join(configs)}"]
    return "\n".join(lines)
