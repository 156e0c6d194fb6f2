"""How fast a device can go: given as numbers, or measured when first needed and then stored."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from rooftile.errors import TuneError
from rooftile.ir.types import DType, f32, f64, find_dtype, i16, i32, i64
from rooftile.runtime import forking, registry, store
from rooftile.runtime.device import Device
from rooftile.runtime.settings import log
from rooftile.tune.work import Work

_SMALLEST_SET = 1 << 14
_LARGEST_SET = 1 << 28
# Flops a byte from which plain arithmetic is the bound on any device: real ones balance under 100.
_SURELY_COMPUTE_BOUND = 128
_FRESH_SECONDS = 5.0  # how long one reading stands before it is worth taking another


def _seconds(amount: float, peak: float) -> float:
    """0 for a peak that is zero, NaN or infinite, which drops the term."""
    return amount / peak if 0 < peak < math.inf else 0.0


class Ceilings:
    """A device's peaks, per second. Pass one to `autotune` to use it in place of measured ones."""

    def __init__(
        self, *, flops: float = math.nan, bandwidth: float = math.nan, launch_overhead: float = 0.0
    ) -> None:
        self._flops, self._bandwidth, self._overhead = flops, bandwidth, launch_overhead

    def peak_flops(self, dtype: Any) -> float:
        return self._flops

    def bandwidth(self, nbytes: float) -> float:
        """Bytes per second, for a working set of `nbytes`."""
        return self._bandwidth

    def launch_overhead(self) -> float:
        return self._overhead

    @property
    def _loaded(self) -> bool:
        """Whether some figure so far could only be measured under load, and so is too low."""
        return False

    def _terms(self, work: Work) -> tuple[float, float]:
        """The least seconds that the arithmetic takes, and that the memory traffic takes."""
        return (
            _seconds(work.flops, self.peak_flops(work.dtype)) if work.flops else 0.0,
            _seconds(work.bytes, self.bandwidth(work.bytes)) if work.bytes else 0.0,
        )

    def _missing(self, work: Work) -> list[Callable[[], object]]:
        """For each ceiling over `work` that has never been measured, what measures it."""
        return []

    def _check(self, work: Work) -> bool:
        """Whether the ceilings over `work` can be trusted to end a search. They may rise."""
        return True

    def _raise(self, work: Work, seconds: float) -> None:
        """Take note that `work` was done in `seconds`."""
        compute, memory = self._terms(work)
        if compute > seconds:
            self._flops = work.flops / seconds
        if memory > seconds:
            self._bandwidth = work.bytes / seconds


@dataclass(frozen=True)
class Probe:
    """One point that can be measured. Every probe gives a rate, so more is always better."""

    kind: str  # "compute", "bandwidth" or "launches"
    setting: Any = None  # a dtype, or the bytes of a working set

    def __str__(self) -> str:
        return self.kind if self.setting is None else f"{self.kind} {self.setting}"


@dataclass
class _Ceiling:
    rate: float = 0.0  # the best that a probe has reached
    seen: float = 0.0  # the best that a candidate has reached
    sound: bool = False  # whether some reading was taken with the device otherwise idle
    read_at: float = -math.inf


class MeasuredCeilings(Ceilings):
    def __init__(self, device: Device) -> None:
        super().__init__()
        self._device = device
        self._identity = device._identity
        self._known: dict[Probe, _Ceiling] = {}

    def peak_flops(self, dtype: Any) -> float:
        element = find_dtype(dtype)
        if element is None:
            raise TuneError(f"{dtype!r} is not a dtype: pass one such as rt.f32")
        probe = self._compute_probe(element)
        return self._rate(probe) if probe else math.nan

    def bandwidth(self, nbytes: float) -> float:
        return self._rate(self._bandwidth_probe(nbytes))

    def launch_overhead(self) -> float:
        return 1 / self._rate(Probe("launches"))

    @property
    def _loaded(self) -> bool:
        return any(not each.sound and each.rate for each in self._known.copy().values())

    def _compute_probe(self, dtype: DType) -> Probe | None:
        properties = self._device.properties
        if f"mma.{dtype}" in properties.matrix_instructions:
            return Probe("compute", dtype)
        if dtype.bits < 32 and properties.matrix_instructions:
            return None  # plain arithmetic would give a ceiling many times too low
        if dtype.is_float:
            computed_as = f64 if dtype is f64 else f32
        else:
            narrow = i16 if i16 in properties.dtypes else i32
            computed_as = {64: i64, 32: i32}.get(dtype.bits, narrow)
        return Probe("compute", computed_as) if computed_as in properties.dtypes else None

    def _bandwidth_probe(self, nbytes: float) -> Probe:
        """The point of the curve at or below `nbytes`, where memory is at least as fast."""
        properties = self._device.properties
        largest = min(properties.max_array_bytes or _LARGEST_SET, _LARGEST_SET)
        caches = properties.cache_bytes
        past_caches = min(4 * caches[-1], largest) if caches else largest
        size = max(int(min(nbytes, past_caches)), _SMALLEST_SET)
        return Probe("bandwidth", 1 << (size.bit_length() - 1))

    def _probes(self, work: Work) -> list[tuple[Probe, float]]:
        """The ceilings that could bound `work`, and how much of it each one bounds."""
        compute = self._compute_probe(work.dtype)
        terms = [(compute, work.flops)]
        plain = compute and not self._device.properties.matrix_instructions
        if not (plain and work.flops >= _SURELY_COMPUTE_BOUND * work.bytes):
            terms.append((self._bandwidth_probe(work.bytes), work.bytes))
        return [(probe, amount) for probe, amount in terms if probe and amount]

    def _terms(self, work: Work) -> tuple[float, float]:
        times = {p.kind: _seconds(amount, self._rate(p)) for p, amount in self._probes(work)}
        return times.get("compute", 0.0), times.get("bandwidth", 0.0)

    def _missing(self, work: Work) -> list[Callable[[], object]]:
        probes = [*(probe for probe, _ in self._probes(work)), Probe("launches")]
        return [partial(self._rate, probe) for probe in probes if not self._ceiling(probe).rate]

    def _ceiling(self, probe: Probe) -> _Ceiling:
        if probe not in self._known:
            rate = (store.get("ceiling", self._key(probe)) or {}).get("rate")
            stored = isinstance(rate, float) and 0 < rate < math.inf
            found = _Ceiling(rate or 0.0, sound=True) if stored else _Ceiling()
            self._known.setdefault(probe, found)
        return self._known[probe]

    def _rate(self, probe: Probe) -> float:
        ceiling = self._ceiling(probe)
        if not ceiling.sound:
            self._refresh(probe)
        return max(ceiling.rate, ceiling.seen)

    def _key(self, probe: Probe) -> str:
        return f"{probe} on {self._identity}"

    def _refresh(self, probe: Probe) -> None:
        """Take a reading, unless there is a fresh one. Load only ever lowers one: keep the best."""
        ceiling = self._known[probe]
        with _lock_of(self._device):
            if time.monotonic() - ceiling.read_at < _FRESH_SECONDS:
                return
            rate, loaded = self._read(probe)
            log(f"measured {probe}: {rate:.3g}/s{' under load' if loaded else ''}")
            news = rate > ceiling.rate or not ceiling.sound
            ceiling.rate = max(ceiling.rate, rate)
            ceiling.sound |= not loaded
            ceiling.read_at = time.monotonic()
            if ceiling.sound and news:
                value = {"probe": str(probe), "rate": float(ceiling.rate)}
                store.put(
                    "ceiling", self._key(probe), value, device=self._identity, label=str(probe)
                )

    def _read(self, probe: Probe) -> tuple[float, bool]:
        from rooftile.tune.roofline import probes

        return probes.read(self._device, probe.kind, probe.setting)

    def _check(self, work: Work) -> bool:
        times = {probe: amount / self._rate(probe) for probe, amount in self._probes(work)}
        binding = max(times, key=times.__getitem__)
        checked = [binding]
        if self.launch_overhead() > 0.1 * times[binding]:
            checked.append(Probe("launches"))
        for probe in checked:
            self._refresh(probe)
        return all(self._known[probe].sound for probe in checked)

    def _raise(self, work: Work, seconds: float) -> None:
        # A `work` that overstates looks just like a ceiling that is too low. So the probe gets
        # another try, a candidate is believed only up to twice the probe, and it is never stored.
        for probe, amount in self._probes(work):
            if (reached := amount / seconds) > self._rate(probe):
                self._refresh(probe)
                ceiling = self._known[probe]
                if reached <= 2 * ceiling.rate:
                    ceiling.seen = reached


_measured: dict[tuple[str, str], MeasuredCeilings] = {}
_locks: dict[str, threading.RLock] = {}


def _lock_of(device: Device) -> threading.RLock:
    """Two probes at once would slow each other."""
    return _locks.setdefault(device.name, forking.lock())


def ceilings_for(device: str | Device | None = None) -> Ceilings:
    """The ceilings of a device at the present thread count. A simulator has none."""
    found = registry.device(device)
    if found.simulated:
        return Ceilings()
    key = (store.location(), found._identity)
    return _measured.get(key) or _measured.setdefault(key, MeasuredCeilings(found))
