"""Reads a list of configs, or of priority groups of them, and gives each a lasting name."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rooftile.errors import TuneError
from rooftile.runtime.store.keys import unqualified
from rooftile.tune.keys.naming import describe, digest

Groups = list[list[dict[str, Any]]]


@dataclass(frozen=True, eq=False)
class Config:
    values: dict[str, Any]
    name: str  # the same in every process
    group: int
    rank: int  # in the order of preference


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, Mapping | str | bytes)


def read_groups(given: Any) -> Groups:
    """Each inner list is a group, and so is each run of configs that stand alone."""
    if not _is_sequence(given):
        raise TuneError(f"`configs` is {given!r}, but must be a list of dicts, or give one")
    groups: Groups = [[]]
    for item in given:
        if _is_sequence(item):
            groups += [list(map(_read_config, item)), []]
        else:
            groups[-1].append(_read_config(item))
    if not any(groups):
        raise TuneError("`configs` is empty: give at least one, such as {'width': 8}")
    return list(filter(None, groups))


def _read_config(item: Any) -> dict[str, Any]:
    if not isinstance(item, Mapping) or not all(isinstance(name, str) for name in item):
        raise TuneError(f"the config {item!r} must be a dict from parameter names to values")
    return dict(item)


def name_configs(groups: Groups, text_of: Callable[[dict[str, Any]], str]) -> list[Config]:
    configs: list[Config] = []
    occurrences: Counter[str] = Counter()  # tells apart values that have no name but their type's
    for number, group in enumerate(groups):
        for values in group:
            text = text_of(values)
            occurrences[text] += 1
            name = digest(text, str(occurrences[text]))
            configs.append(Config(values, name, number, len(configs)))
    return configs


def portable_text(values: dict[str, Any], parameters: Sequence[str]) -> str:
    """A config, in words that outlast the renaming of parameters, classes and modules."""
    labels = {name: f"#{n}" for n, name in enumerate(parameters)}
    return ", ".join(sorted(f"{labels.get(n, n)}={_portable(v)}" for n, v in values.items()))


def _portable(value: Any) -> str:
    """A dataclass goes by its own repr, or else by the fields that are not at their defaults."""
    if type(value) is int:
        return repr(value)
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return unqualified(describe(value))
    if not value.__dataclass_params__.repr and " at 0x" not in (text := repr(value)):  # type: ignore[attr-defined]
        return unqualified(text)
    parts = []
    for field in dataclasses.fields(value):
        held = getattr(value, field.name)
        if field.compare and not (type(held) is type(field.default) and held == field.default):
            parts.append(f"{field.name}={_portable(held)}")
    return f"({', '.join(parts)})"


def configs_digest(configs: list[Config]) -> str:
    return digest(*(f"{config.group} {config.name}" for config in configs))
