"""The first run of a config at some shape: it stands, or else it is undone for the next config."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

from rooftile.errors import CompileError, InvalidConfig
from rooftile.tune.check.copies import NoCopy
from rooftile.tune.check.problem import TuningProblem
from rooftile.tune.check.rehearsal import Disturbed, rehearsing
from rooftile.tune.check.snapshot import Snapshot
from rooftile.tune.check.undo import Undo
from rooftile.tune.failures import is_fatal, is_shortage
from rooftile.tune.keys.configs import Config
from rooftile.tune.keys.definition import Definition
from rooftile.tune.keys.naming import is_own_namespace
from rooftile.tune.keys.reach import namespaces_in
from rooftile.tune.search.rejection import Rejected
from rooftile.tune.search.results import Result


class Outdated(Exception):
    """The stored winner no longer launches the kernels that were timed and checked."""


class Unchecked(Exception):
    """For this call a config launches code that no check has seen: an edge mask, or an edit."""


@dataclass(frozen=True)
class Choice:
    config: Config
    result: Result | None
    returned: Any = None
    launches: int = 0  # how many a call makes
    suspect: bool = False  # it was Outdated or Unchecked, but could not be undone


@dataclass(frozen=True)
class Attempt:
    """Its methods raise Rejected, Outdated or Unchecked if another try should follow."""

    definition: Definition
    problem: TuningProblem
    config: Config
    result: Result | None
    required: list[str]  # the kernels that it must launch
    allowed: list[str] | None  # the only ones that it may

    def run(
        self, invoke: Callable[..., Any], running: AbstractContextManager[Any], *, saving: bool
    ) -> Choice:
        """On the caller's arguments. Without `saving`, no memory is copied."""
        function, snapshot = partial(invoke, self.config.values), None
        if not self.definition.is_op and (saving or self.required):
            values, own = self.problem.values, self.definition.function
            snapshot = Snapshot(values)
            if not snapshot.is_whole or any(
                is_own_namespace(n, own) for n in namespaces_in(values)
            ):
                # The objects must see one call, so a run that may not stand is made on copies.
                if self.result:
                    self.rehearse()
                snapshot = None
        undo = self._undo(saving, snapshot)
        try:
            try:
                with running:
                    returned = undo.run(function, hidden=False)
            except Exception as error:
                # A config that refuses a call does so before it writes, and launches are seen.
                harmless = isinstance(error, InvalidConfig) or self.definition.is_op
                if undo.spoilt or not (harmless or undo.is_complete) or self._is_final(error):
                    raise
                undo.undo(function)
                raise self._verdict(error) from None
            launched = undo.last.fingerprints
            undoable = not undo.spoilt and (snapshot or self.definition.is_op)
            if (suspicion := self._suspicion(launched)) and undoable:
                undo.undo(function)
                raise suspicion
        finally:
            undo.release()
        return Choice(self.config, self.result, returned, len(launched), bool(suspicion))

    def rehearse(self) -> Choice:
        """On copies, for `explain`. Where there can be none, the config is taken on trust."""
        function = partial(self.definition.invoke, self.config.values)
        try:
            with rehearsing(self.definition, self.problem) as sandbox:
                try:
                    sandbox.run(function)
                except Exception as error:
                    if self._is_final(error):
                        raise
                    sandbox.settle(function)
                    raise self._verdict(error) from None
                suspicion = self._suspicion(sandbox.last.fingerprints)
                sandbox.settle(function)
                if suspicion:
                    raise suspicion
        except Exception as error:
            if not isinstance(error, NoCopy | Disturbed) and not is_shortage(error):
                raise
        return Choice(self.config, self.result)

    def _suspicion(self, launched: list[str]) -> type[Exception] | None:
        if not set(self.required) <= set(launched):
            return Outdated
        return None if self.allowed is None or set(launched) <= set(self.allowed) else Unchecked

    def _is_final(self, error: Exception) -> bool:
        """The library's configs all have tests, and a failure of one is never the shape's doing."""
        passing = isinstance(error, InvalidConfig) or is_shortage(error) or self._outdates(error)
        return is_fatal(error) or not (passing or not self.definition.is_op)

    def _outdates(self, error: Exception) -> bool:
        uncompiled = isinstance(error, CompileError) and not isinstance(error, InvalidConfig)
        return uncompiled and bool(self.required)

    def _verdict(self, error: Exception) -> Exception:
        return Outdated() if self._outdates(error) else Rejected.by(error)

    def _undo(self, saving: bool, snapshot: Snapshot | None) -> Undo:
        """Saves as little as will do."""
        problem, result, declared = self.problem, self.result, self.definition.writes
        arrays = problem.arrays + problem.held
        if (
            declared is not None and self.definition.is_op
        ):  # the next config overwrites a plain output anyway
            outputs = [array for array in arrays if array.parameter in declared]
            updated = result.updated if result and saving else []
            saved = [array for array in outputs if updated and array.place in updated]
            exposed = [a for a in outputs if a not in saved and problem.is_aliased(a)]
            return Undo(problem, saved, exposed, None, others=False)
        if not (saving and snapshot):
            return Undo(problem, [], arrays, snapshot, others=False)
        if result and result.written is not None:
            arrays = [array for array in arrays if array.place in result.written]
        return Undo(problem, arrays, [], snapshot, others=True)
