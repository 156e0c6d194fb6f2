"""These run on "cuda:0": a GPU, or in a process of their own the stand-in for its driver."""

import os

import pytest

import rooftile as rt
from rooftile.tune.search.attempt import Attempt, Choice
from tests.tune.gpu_cases import *  # noqa: F403
from tests.tune.gpu_cases import OPS, call_of, records

# WebGPU runs these too, and on the stand-in each of their kernels is compiled four times.
if "STAND_IN_FOLDER" in os.environ and not os.environ.get("ALL_KERNELS"):
    del test_what_the_device_says_of_arrays_is_what_the_host_says  # noqa: F821
    del test_tuning_on_large_arrays_moves_only_samples_to_the_host  # noqa: F821


@pytest.fixture
def device():
    return "cuda:0"


@pytest.mark.parametrize("op", OPS)
def test_no_op_is_tuned_or_copied_inside_a_capture(op, device, played_candidates, monkeypatch):
    def note(attempt, invoke, running, saving):
        attempts.append((attempt.config.rank, saving))
        return Choice(attempt.config, attempt.result)

    attempts, call = [], call_of(op, device, 32)
    monkeypatch.setattr(Attempt, "run", note)
    monkeypatch.setattr(type(rt.device(device)), "_capturing", True)
    call()
    assert set(attempts) == {(0, False)} and not records()
