"""Reads a list of configs, or of priority groups of them, and gives each a lasting name."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from rooftile.errors import TuneError
from rooftile.tune.naming import describe, digest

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


def name_configs(groups: Groups) -> list[Config]:
    configs: list[Config] = []
    occurrences: Counter[str] = Counter()  # tells apart values that have no name but their type's
    for number, group in enumerate(groups):
        for values in group:
            text = describe(values)
            occurrences[text] += 1
            name = digest(text, str(occurrences[text]))
            configs.append(Config(values, name, number, len(configs)))
    return configs


def configs_digest(configs: list[Config]) -> str:
    return digest(*(f"{config.group} {config.name}" for config in configs))
