"""A sandbox on the caller's own arguments, for a config's first run at a new shape."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rooftile.errors import KernelError
from rooftile.runtime.device import Operand
from rooftile.runtime.observe import Launch
from rooftile.runtime.overlap import overlap
from rooftile.tune.check.problem import ArrayArgument, TuningProblem
from rooftile.tune.check.regions import can_change, same_view
from rooftile.tune.check.sandbox import Function, Sandbox, restore
from rooftile.tune.check.snapshot import Snapshot
from rooftile.tune.failures import is_shortage


class Undo(Sandbox):
    """It touches the caller's memory only to `undo` a run that failed."""

    def __init__(
        self,
        problem: TuningProblem,
        saved: list[ArrayArgument],
        exposed: list[ArrayArgument],
        snapshot: Snapshot | None,
        *,
        others: bool,
    ) -> None:
        """`exposed` are not saved, though their old contents matter.

        `snapshot` is of the arguments' objects. `others`: also save whatever else launches write.
        """
        super().__init__(problem.device, others=others)
        self._values = problem.values
        self._snapshot = snapshot
        self.exposed = [array.operand for array in exposed if can_change(array.operand)]
        self.spoilt = False  # whether a launch has written what is exposed
        for array in saved:
            known = any(same_view(array.operand, region.operand) for region in self.regions)
            if can_change(array.operand) and not known:
                self._save(array.path, array.operand)
                self.regions += self.last.others
                self.last.others.clear()

    @property
    def values(self) -> tuple[Any, ...]:
        return self._values

    @property
    def is_complete(self) -> bool:
        """Whether even what host code did can be undone."""
        return self._snapshot is not None and self._watches_others and not self.exposed

    def _save(self, name: str, operand: Operand) -> None:
        try:
            super()._save(name, operand)
        except Exception as error:
            if not is_shortage(error):
                raise
            self.exposed.append(operand)

    def _see(self, launch: Launch, run: Callable[[], None]) -> None:
        def noting() -> None:
            written = (launch.args[n] for n in launch.writes)
            self.spoilt |= any(overlap(each, other) for each in written for other in self.exposed)
            run()

        super()._see(launch, noting)

    def restore_all(self) -> None:
        restore(self.regions)
        if self._snapshot:
            self._snapshot.restore()

    def undo(self, function: Function) -> None:
        with suppress(KernelError):
            self._device.synchronize()
        self.settle(function)
        self.restore_all()
