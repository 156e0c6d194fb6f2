"""Everything that `autotune` was given, checked once."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from functools import cached_property, partial
from numbers import Real
from typing import Any

from rooftile.errors import TuneError
from rooftile.language.frontend.annotations import is_const
from rooftile.language.rewriting.origins import in_library
from rooftile.tune.keys.arguments import hashable
from rooftile.tune.keys.configs import (
    Config,
    Groups,
    configs_digest,
    name_configs,
    portable_text,
    read_groups,
)
from rooftile.tune.keys.naming import describe, digest, source_digest
from rooftile.tune.keys.parameters import Parameters
from rooftile.tune.roofline.ceilings import Ceilings
from rooftile.tune.work import Work


def _read_tolerance(given: Any) -> float | tuple[float, float] | None:
    def is_size(value: Any) -> bool:
        return isinstance(value, Real) and 0 <= float(value) < math.inf

    if given is None or is_size(given):
        return None if given is None else float(given)
    if isinstance(given, tuple | list) and len(given) == 2 and all(map(is_size, given)):
        return float(given[0]), float(given[1])
    wanted = "a relative error from 0 up, or a pair (rtol, atol)"
    raise TuneError(f"`tolerance` is {given!r}, but must be {wanted}")


class Definition:
    def __init__(
        self,
        function: Any,
        configs: Groups | Callable[..., Any],
        *,
        name: str | None,
        work: Any,
        key: Any,
        reference: Any,
        tolerance: Any,
        version: Any,
        clock: Callable[[], float] | None,
        ceilings: Ceilings | None,
        writes: tuple[str, ...] | None,
        ranked: bool,
        sum_order: Callable[[dict[str, Any]], Hashable] | None,
    ) -> None:
        self.function, self.key_function = function, key
        self._given = (configs, reference, version)
        if name is not None and not (isinstance(name, str) and name):
            raise TuneError(f"`name` is {name!r}, but must be a string such as 'mylib.scale'")
        self.id = name
        self._options = {
            "name": name,
            "work": work,
            "key": key,
            "reference": reference,
            "tolerance": tolerance,
            "version": version,
            "clock": clock,
            "ceilings": ceilings,
            "writes": writes,
            "ranked": ranked,
            "sum_order": sum_order,
        }
        if callable(configs):
            self.parameters = Parameters(function, configs)
        else:
            names = dict.fromkeys(each for group in configs for config in group for each in config)
            self.parameters = Parameters(function, names)
            self._check(configs)
        adapt = self.parameters.adapt
        self.name = self.parameters.function_name
        self.invoke = self.parameters.invoker(function)
        self.configs_function = adapt(configs, "`configs`") if callable(configs) else None
        self._work = None if work is None else adapt(work, "`work`")
        self.key = None if key is None else adapt(key, "`key`")
        self.reference = None if reference is None else adapt(reference, "`reference`")
        self.tolerance = _read_tolerance(tolerance)
        if clock is not None and not callable(clock):
            raise TuneError(f"`clock` is {clock!r}, but must be a function like time.perf_counter")
        if ceilings is not None and not isinstance(ceilings, Ceilings):
            raise TuneError(f"`ceilings` is {ceilings!r}, but must be a rooftile.tune.Ceilings")
        if ranked not in (True, False):
            raise TuneError(f"`ranked` is {ranked!r}, but must be True or False")
        if sum_order is not None and not callable(sum_order):
            wanted = "a function of a config, such as lambda config: config['depth']"
            raise TuneError(f"`sum_order` is {sum_order!r}, but must be {wanted}")
        self.clock, self.ceilings, self.writes = clock, ceilings, writes
        self.ranked, self._sum_order = bool(ranked), sum_order
        self.constants = [is_const(p.annotation) for p in self.parameters.arguments]
        known = [parameter.name for parameter in self.parameters.arguments]
        if writes is not None and (isinstance(writes, str) or not set(writes) <= set(known)):
            raise TuneError(f"`writes` is {writes!r}, but must be a tuple of names from {known}")
        # An op's configs all have tests, and whatever else its launches write is scratch.
        self.is_op = writes is not None and in_library(getattr(function, "__module__", None))
        # Now, while what a closure captured is still as its factory left it.
        self.group = name or f"{self.name} {digest(describe(function))}"

    def __reduce__(self) -> tuple[Any, ...]:
        """The adapters are generated, so they are made again."""
        return (
            partial(Definition, **self._options),
            (self.function, self._given[0]),
            {"group": self.group},
        )

    def _config_text(self, values: dict[str, Any]) -> str:
        if self.id is None:
            return describe(values)
        return portable_text(values, [parameter.name for parameter in self.parameters.tunable])

    def _check(self, groups: Groups) -> None:
        for group in groups:
            for config in group:
                self.parameters.check_config(config)

    @cached_property
    def _fixed_configs(self) -> list[Config]:
        given = self._given[0]
        return [] if callable(given) else name_configs(given, self._config_text)

    def configs(self, values: tuple[Any, ...]) -> list[Config]:
        if self.configs_function is None:
            return self._fixed_configs
        groups = read_groups(self.configs_function(*values))
        self._check(groups)
        return name_configs(groups, self._config_text)

    def sum_order(self, config: Config) -> Hashable:
        """Equal for two configs that give the same bits."""
        if self._sum_order is None:
            return config.name
        order: Hashable = hashable(self._sum_order(dict(config.values)))
        return order

    def work(self, values: tuple[Any, ...]) -> Work | None:
        work = self._work(*values) if self._work else None
        if work is not None and not isinstance(work, Work):
            raise TuneError(f"`work` of {self.name} gave {work!r}, but must give an rt.Work")
        return work

    @cached_property
    def fingerprint(self) -> str:
        """Changes when a stored winner needs tuning and checking again.

        It is taken at the first call, when the kernels that the function names are all defined.
        """
        configs, reference, version = self._given
        values = [value for config in self._fixed_configs for value in config.values.values()]
        return digest(
            source_digest(self.function, configs, reference, *values),
            configs_digest(self._fixed_configs),
            describe(
                (getattr(reference, "__qualname__", bool(reference)), self.tolerance, version)
            ),
        )
