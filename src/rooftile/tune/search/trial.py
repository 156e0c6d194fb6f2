"""Runs candidates for the race: checks each one once, then times it."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from rooftile.errors import DeviceError, TuneError
from rooftile.runtime.device import Device, Operand
from rooftile.runtime.observe import counters, unobserved
from rooftile.tune.check import compare
from rooftile.tune.check.copies import NoCopy
from rooftile.tune.check.coverage import Check, Inputs
from rooftile.tune.check.expected import Expected, Output
from rooftile.tune.check.regions import ArraySpan, read, same_view, write
from rooftile.tune.check.rehearsal import Rehearsal
from rooftile.tune.check.sandbox import Function
from rooftile.tune.failures import interruptible, is_fatal, is_shortage
from rooftile.tune.keys.arguments import operand_of
from rooftile.tune.keys.configs import Config
from rooftile.tune.keys.definition import Definition
from rooftile.tune.record import show_config
from rooftile.tune.search.launches import Launches
from rooftile.tune.search.rejection import Rejected

WRONG = "its answer differs from the trusted one"

_BATCH_SECONDS = 1e-3  # shorter calls are repeated, until the timer and cold caches stop mattering
_MAX_BATCH = 256
_LONG_SECONDS = 0.2
_PART_SECONDS = 0.02
_REPEATS = 8  # of the trusted function, to see whether a difference is one that it shows itself


class Distrusted(Exception):
    """A candidate differs from one that was trusted only because it had jumped the queue."""


def _is_named_output(region: ArraySpan) -> bool:
    return re.search(r"\bout(put)?s?\b", region.name) is not None


def _write_result(reference: Function, target: Operand, *values: Any) -> None:
    write(
        target, read(operand_of(reference(*values), "the result")).astype(target.dtype, copy=False)
    )


class Trial:
    def __init__(self, definition: Definition, device: Device, sandbox: Rehearsal) -> None:
        self._whole = 0.0  # the seconds of the trusted config's run, once one has been timed
        self._spare = 0.0  # the same, if no sample has used it
        self.is_slow = False
        self._definition, self._device, self._sandbox = definition, device, sandbox
        self._expected: Expected | None = None
        self.trusted: Config | None = None
        self._target: ArraySpan | None = None  # the argument that the reference's result stands for
        self._repeats_left = 3 * _REPEATS
        self.fingerprints: dict[Config, list[str]] = {}
        if definition.reference:
            self._trust_reference()

    def check_of(self, inputs: Inputs) -> Check:
        """What passing this trial shows."""
        assert self._expected
        outputs = [
            output.region.original for output in self._expected.outputs if output.overwritten
        ]

        def ignored(operand: Operand) -> bool:
            return any(each is not None and same_view(operand, each) for each in outputs)

        return inputs.check(ignored, self._expected.answers())

    def updated(self) -> list[ArraySpan]:
        """The written regions whose old contents matter."""
        outputs = self._expected.outputs if self._expected else []
        overwritten = {output.region for output in outputs if output.overwritten}
        return [r for r in self._sandbox.regions if r.written and r not in overwritten]

    def _call(self, config: Config) -> Function:
        return partial(self._definition.invoke, config.values)

    def _oracle(self) -> Function:
        if self.trusted:
            return self._call(self.trusted)
        assert self._definition.reference
        if self._target:
            return partial(_write_result, self._definition.reference, self._target.operand)
        return self._definition.reference

    def _trust_reference(self) -> None:
        try:
            with interruptible():
                self._trust(self._oracle(), exact=False)
        except Exception as error:
            if is_fatal(error) or is_shortage(error) or isinstance(error, NoCopy):
                raise
            reason = f"{type(error).__name__}: {error}"
            raise TuneError(f"the reference of {self._definition.name} failed: {reason}") from error

    def _trust(self, call: Function, *, exact: bool) -> None:
        sandbox, self._expected = self._sandbox, None
        sandbox.reset()
        expected = Expected(sandbox, sandbox.run(call), self._definition.tolerance, exact=exact)
        sandbox.settle(call)
        expected.forget_scratch(sandbox)
        trusted_run = sandbox.last
        suspects = list(filter(self._may_be_overwritten, expected.outputs))
        if not suspects and expected.shows_nothing() and len(expected.outputs) > 1:
            # So an output held the right answer already. Ints may be indices: only the last.
            *inputs, last = expected.outputs
            suspects = [o for o in inputs if compare.is_inexact(o.region.operand.dtype)]
            suspects += [last] if compare.can_poison(last.region.operand.dtype) else []
            suspects = [output for output in suspects if not output.region.read_first]
        for output in suspects:
            self._find_overwritten(call, expected, output)
        self._expected, sandbox.last = expected, trusted_run

    def _may_be_overwritten(self, output: Output) -> bool:
        """Whether it is safe to try poison, which a function may not survive in an input."""
        region = output.region
        if not compare.can_poison(region.operand.dtype):
            return False
        # An output that NumPy code fills shows no change if it held the right answer already.
        named = region.name in (self._definition.writes or ())
        declared = self._definition.is_op or named or _is_named_output(region)
        if region.read_first and not self._definition.is_op:
            return declared and region.written and compare.is_inexact(region.operand.dtype)
        return region.written or declared

    def _find_overwritten(self, call: Function, expected: Expected, output: Output) -> None:
        """Only host code knows what it reads. So ask it: does poison change what it gives?"""
        self._sandbox.reset()
        expected.poison()
        output.poison()
        try:
            self._device.synchronize()
            start = time.perf_counter()
            with unobserved(), np.errstate(all="ignore"):
                result = self._sandbox.call(call)
            seconds = time.perf_counter() - start
        except Exception as error:
            if is_fatal(error):
                raise
            self._sandbox.restore_all()
            return
        if self._definition.is_op and seconds >= _LONG_SECONDS:
            self._whole = self._spare = seconds
        if not expected.difference(result, ignoring=output):
            output.overwritten = output.find_overwritten()

    @contextmanager
    def _rejecting(self, config: Config) -> Iterator[None]:
        try:
            with interruptible():
                yield
        except Exception as error:
            if is_fatal(error):
                culprit = f"{self._definition.name} with {show_config(config.values)}"
                fatal = DeviceError(f"tuning has ended, since {culprit} broke the device: {error}")
                vars(fatal)["fatal"] = True
                raise fatal from error
            if isinstance(error, NoCopy) or (self._definition.reference and not self._expected):
                raise  # it was not the candidate that failed
            if is_shortage(error) and self._definition.is_op and not self._expected:
                raise  # an op's configs need much the same memory
            self._sandbox.settle(self._call(config))
            self._sandbox.restore_all()
            raise Rejected.by(error) from None

    def warm_up(self, config: Config) -> None:
        call, difference = self._call(config), ""
        with self._rejecting(config):
            if self._expected is None:
                self._trust(call, exact=True)
                self.trusted = config
            else:
                difference = self._check(call)
                if difference and self._find_variation():
                    difference = self._check(call)
        self.fingerprints[config] = self._sandbox.last.fingerprints
        if difference:
            if self.trusted and config.rank < self.trusted.rank:
                raise Distrusted
            oracle = show_config(self.trusted.values) if self.trusted else "the reference"
            raise Rejected("wrong", f"{difference} as with {oracle}", WRONG)

    def confirm_trusted(self, configs: list[Config]) -> None:
        """If the trusted candidate jumped the queue, compare it with the first that can run."""
        for config in configs:
            if self.trusted is None or config.rank >= self.trusted.rank:
                return
            with suppress(Rejected):
                if config not in self.fingerprints:
                    self.warm_up(config)
                return

    def _check(self, call: Function) -> str:
        sandbox, expected = self._sandbox, self._expected
        assert expected is not None
        sandbox.reset()
        expected.poison()
        result = sandbox.run(call)
        target = self._output_for_reference() if result is None else None
        difference = "" if target else expected.difference(result)
        del result
        sandbox.settle(call)
        if target is None:
            return difference
        del expected
        self._target = target
        self._trust_reference()
        return self._check(call)

    def _find_variation(self) -> bool:
        """Repeat the trusted function, as long as it may yet differ from itself in a new way."""
        sandbox, expected, found, idle = self._sandbox, self._expected, False, 0
        assert expected is not None
        while self._repeats_left and idle < (2 if found else _REPEATS):
            self._repeats_left -= 1
            sandbox.reset()
            expected.poison()
            with unobserved():
                news = expected.learn(sandbox.call(self._oracle()))
            found, idle = found or news, 0 if news else idle + 1
        return found

    def _output_for_reference(self) -> ArraySpan | None:
        """If the reference returns what the function writes in an argument: that argument."""
        shape = self._expected.only_returns() if self._expected and not self.trusted else None
        if shape is None:
            return None
        fitting = [r for r in self._sandbox.regions if r.operand.shape == shape]
        written = [r for r in fitting if r.written or r.changed()]
        written = written or [r for r in fitting if _is_named_output(r)]
        return written[0] if len(written) == 1 else None

    def sample(self, config: Config) -> float:
        counters["measured"] += 1
        with self._rejecting(config), unobserved():
            if self._spare and config is self.trusted:
                seconds, self._spare = self._spare, 0.0
                return seconds
            return self._measure(config)

    def _measure(self, config: Config) -> float:
        seconds = self._time(config, 1)
        self.is_slow |= seconds >= _LONG_SECONDS and not self._definition.clock
        if self._definition.clock or seconds >= _BATCH_SECONDS:
            return seconds
        # That short call has woken the device's threads and filled its caches.
        # An update cannot repeat unrestored: a counter would run off the end of its list.
        count = min(math.ceil(_BATCH_SECONDS / max(seconds, 1e-9)), _MAX_BATCH)
        return self._time(config, 1 if self._must_reset() else count)

    def _must_reset(self) -> bool:
        return self._sandbox.updates_state or bool(self.updated())

    def _time(self, config: Config, count: int) -> float:
        call, clock = self._call(config), self._definition.clock
        if self._must_reset():
            self._sandbox.reset()
        call = partial(call, *self._sandbox.values)
        if self._definition.is_op and clock is None:
            call = Launches(call).runner()

        def batch() -> None:
            for _ in range(count):
                call()

        if clock is None:
            return self._device._time(batch) / count
        start = clock()
        batch()
        self._device.synchronize()
        return clock() - start


class TrialInParts(Trial):
    """An op's long call is timed on a part of its cubes, and checked only if it wins."""

    def __init__(self, definition: Definition, device: Device, sandbox: Rehearsal) -> None:
        super().__init__(definition, device, sandbox)
        self.unchecked: set[Config] = set()
        self._scale = 0.0  # of the trusted config's whole time over the estimate from its part

    def warm_up(self, config: Config) -> None:
        if self._whole:
            with self._rejecting(config):
                launches = self._launches(config)
            if launches.can_be_cut and self._trusted_can_be_cut:
                self.fingerprints[config] = launches.fingerprints
                self.unchecked.add(config)
                return
        super().warm_up(config)

    def is_faster_whole(self, config: Config) -> bool:
        """Checks an unchecked config, and times that run. It may raise Rejected."""
        super().warm_up(config)
        return self._sandbox.last.seconds < self._whole

    def _launches(self, config: Config) -> Launches:
        return Launches(partial(self._call(config), *self._sandbox.values))

    @cached_property
    def _trusted_can_be_cut(self) -> bool:
        return self.trusted is not None and self._launches(self.trusted).can_be_cut

    def _measure(self, config: Config) -> float:
        """Cubes may differ in their work, so the trusted config's whole run sets the scale."""
        is_cut = self._whole and self._trusted_can_be_cut
        if not (is_cut and (config in self.unchecked or config is self.trusted)):
            return super()._measure(config)
        if not self._scale:
            assert self.trusted
            self._scale = self._whole / min(self._estimate(self.trusted) for _ in range(2))
        return self._scale * self._estimate(config)

    def _estimate(self, config: Config) -> float:
        if self._must_reset():
            self._sandbox.reset()
        return self._launches(config).estimate(_PART_SECONDS / self._whole)
