"""The autotuner: it knows how fast the hardware can go, and stops when a candidate is close."""

from typing import TYPE_CHECKING

from rooftile import _lazy
from rooftile.tune.decorator import autotune
from rooftile.tune.effort import Effort
from rooftile.tune.work import Work

if TYPE_CHECKING:
    from rooftile.tune.record import Record
    from rooftile.tune.roofline.ceilings import Ceilings, ceilings_for
    from rooftile.tune.samples import SampleSet

__all__ = ["Ceilings", "Effort", "Record", "SampleSet", "Work", "autotune", "ceilings_for"]

_PARTS = {"roofline.ceilings": "Ceilings ceilings_for", "record": "Record", "samples": "SampleSet"}

if not TYPE_CHECKING:
    __getattr__, __dir__ = _lazy.loader(globals(), _PARTS)
