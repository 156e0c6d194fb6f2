import math
from dataclasses import replace
from types import SimpleNamespace

import pytest

import rooftile as rt
from rooftile import bf16, f32, f64, i8, settings
from rooftile.runtime.observe import counters
from rooftile.tune import Work, ceilings_for
from rooftile.tune.roofline import ceilings
from rooftile.tune.roofline.ceilings import MeasuredCeilings
from tests.tune.simulation import Simulated

pytestmark = pytest.mark.usefixtures("empty_store")


class Scripted(MeasuredCeilings):
    """A device whose probes all give `rate`. A new one stands for a new process."""

    def __init__(self, rate, loaded=False, **changes):
        changes = {"cache_bytes": (1 << 15, 1 << 20), "matrix_instructions": ()} | changes
        properties = replace(rt.device("cpu").properties, **changes)
        super().__init__(SimpleNamespace(name="scripted", _identity="one", properties=properties))
        self.reading, self.probed = (rate, loaded), []

    def _read(self, probe):
        self.probed.append(str(probe))
        return (math.inf, True) if probe.kind == "launches" else self.reading


def test_only_the_points_that_are_needed_are_measured_and_only_once():
    device = Scripted(100.0)
    for nbytes in (1, 100, 70_000, 130_000, 1 << 22, 1 << 40):
        device.bandwidth(nbytes)
    for dtype in (f32, bf16, i8, "float32"):
        device.peak_flops(dtype)
    sets = [f"bandwidth {1 << power}" for power in (14, 16, 22)]
    assert device.probed == [*sets, "compute f32", "compute i16"]
    later = Scripted(1.0)
    assert (later.peak_flops(f32), later.bandwidth(70_000), later.probed) == (100, 100, [])


def test_plain_arithmetic_is_no_ceiling_for_matrix_instructions():
    device = Scripted(100.0, matrix_instructions=("mma",))
    assert math.isnan(device.peak_flops(bf16)) and device.peak_flops(f64) == 100


def test_a_ceiling_measured_under_load_is_not_kept(monkeypatch):
    device = Scripted(35.0, loaded=True)
    assert device.peak_flops(f32) == 35
    monkeypatch.setattr(ceilings, "_FRESH_SECONDS", 0)
    assert Scripted(90.0).peak_flops(f32) == 90
    device.reading = (100.0, False)
    assert device.peak_flops(f32) == 100


def test_a_ceiling_measured_under_load_does_not_end_a_search():
    record = Simulated([3, 1], ceilings=Scripted(35.0, loaded=True)).explain()
    assert record.winner == {"n": 1}


def test_a_stored_ceiling_is_checked_before_it_ends_a_search():
    Scripted(35.0).peak_flops(f32)
    record = Simulated([3, 1.1, 1], ceilings=Scripted(100.0)).explain()
    assert (record.winner, record.stop_reason) == ({"n": 1}, "bound")
    assert Scripted(1.0).peak_flops(f32) == 100


def test_load_during_the_check_does_not_lower_a_ceiling():
    Scripted(100.0).peak_flops(f32)
    record = Simulated([3, 1.1], ceilings=Scripted(35.0, loaded=True)).explain()
    assert (record.winner, record.stop_reason) == ({"n": 1}, "bound")


def test_a_candidate_raises_a_ceiling_but_overstated_work_does_not():
    device = Scripted(100.0)
    device._raise(Work(flops=125), 1)
    device._raise(Work(flops=1e9), 1)
    assert (device.peak_flops(f32), Scripted(1.0).peak_flops(f32)) == (125, 100)


def test_ceilings_belong_to_one_store_and_thread_count(tmp_path):
    with settings(threads=1):
        first = ceilings_for("cpu")
        assert ceilings_for("cpu") is first
        with settings(cache_dir=tmp_path):
            assert ceilings_for("cpu") is not first
    with settings(threads=2):
        assert ceilings_for("cpu") is not first


def test_a_simulator_has_no_ceilings():
    assert math.isnan(ceilings_for("sim").bandwidth(1 << 20))


def test_the_probes_run_on_the_cpu():
    cpu, measured = ceilings_for("cpu"), counters["measured"]
    peaks = [cpu.peak_flops(f32), cpu.peak_flops(i8), cpu.bandwidth(1 << 18), cpu.launch_overhead()]
    assert all(0 < peak < math.inf for peak in peaks) and counters["measured"] > measured


@pytest.mark.parametrize(("flops", "probes"), [(128, ["compute"]), (100, ["compute", "bandwidth"])])
def test_bandwidth_is_measured_only_where_it_could_be_the_bound(flops, probes):
    device = Scripted(100.0)
    Simulated([3, 1.5], work=lambda x: Work(flops, 1), ceilings=device).explain()
    assert [probe.split()[0] for probe in device.probed] == [*probes, "launches"]
