"""The autotuner: it knows how fast the hardware can go, and stops when a candidate is close."""

from importlib import import_module
from typing import TYPE_CHECKING

from rooftile.tune.decorator import autotune
from rooftile.tune.effort import Effort
from rooftile.tune.work import Work

if TYPE_CHECKING:
    from rooftile.tune.record import Record
    from rooftile.tune.roofline.ceilings import Ceilings, ceilings_for
    from rooftile.tune.samples import SampleSet

__all__ = ["Ceilings", "Effort", "Record", "SampleSet", "Work", "autotune", "ceilings_for"]

# Loaded on first use, to keep `import rooftile` quick.
_HOMES = {
    "Ceilings": "roofline.ceilings",
    "ceilings_for": "roofline.ceilings",
    "Record": "record",
    "SampleSet": "samples",
}

if not TYPE_CHECKING:  # or a type checker would pass any misspelt name

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
