"""Whom a GPU's fault reaches. WebGPU's tests and the CUDA stand-in's each give these a `device`."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rooftile as rt
from tests.systems import needs_fork


@rt.kernel
def shift(x: rt.Tensor, out: rt.Tensor, by):
    out[rt.position()] = x[rt.position() + by]


@rt.kernel(checked=False)
def copy(x: rt.Tensor, out: rt.Tensor):
    out[rt.position()] = x[rt.position()]


@pytest.fixture
def ones(device):
    yield lambda shape=4: rt.asarray(np.ones(shape, np.float32), device)
    rt.synchronize()


def elsewhere(function, *args):
    """What a call in a new thread raises, or None."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).exception()


def test_a_fault_reaches_each_reader_once_and_no_bystander(ones):
    out, unrelated = ones(), ones()
    shift.over(4)(ones(), out, 1)
    assert elsewhere(unrelated.numpy) is None
    assert isinstance(elsewhere(out.numpy), IndexError)
    with pytest.raises(IndexError, match=r"\(4,\)"):
        out.numpy()
    assert out.numpy().shape == (4,)
    assert isinstance(elsewhere(float, out[0]), IndexError)


def test_each_thread_gets_its_own_fault(ones):
    outs = {n: ones() for n in (5, 6, 7)}
    for n, out in outs.items():
        assert elsewhere(shift.over(4), ones(n), out, n - 3) is None
    for n in (7, 5, 6):
        with pytest.raises(IndexError, match=rf"\({n},\)"):
            outs[n].numpy()


@pytest.mark.parametrize("found_early", [False, True])
def test_a_fault_follows_the_launches_that_read_what_it_wrote(ones, found_early):
    earlier, middle, last, unrelated = ones(), ones(), ones(), ones()
    copy.over(4)(middle, earlier)
    elsewhere(shift.over(4), ones(), middle, 1)
    if found_early:
        unrelated.numpy()
    copy.over(4)(middle, temporary := ones())
    shift.over(4)(temporary, last, 0)
    del middle, temporary
    assert earlier.numpy().all() and ones().numpy().all()  # which takes the freed memory
    with pytest.raises(IndexError):
        last.numpy()


def test_a_fault_spoils_only_the_view_that_was_written(ones):
    out = ones((4, 2))
    elsewhere(shift.over(4), ones(), out[:, 0], 1)
    assert out[:, 1].numpy().all()
    with pytest.raises(IndexError):
        out[2].numpy()


@pytest.mark.parametrize("mend", ["host", "launch", "in place"])
def test_memory_that_is_written_again_is_sound_for_all(ones, mend):
    out = ones()
    shift.over(4)(ones(), out, 1)
    with pytest.raises(IndexError):
        rt.synchronize()
    if mend == "host":
        out[...] = 1
    else:
        shift.over(4)(ones() if mend == "launch" else out, out, 0)
    assert elsewhere(out.numpy) is None


def test_a_wait_in_another_thread_takes_no_fault_from_its_launcher(ones):
    shift.over(4)(ones(), ones(), 1)
    assert isinstance(elsewhere(rt.synchronize), IndexError)
    assert elsewhere(rt.synchronize) is None
    with pytest.raises(IndexError):
        rt.synchronize()


def test_a_second_fault_is_still_on_what_it_wrote(ones):
    first, second = ones(), ones()
    shift.over(4)(ones(5), first, 2)
    shift.over(4)(ones(6), second, 3)
    for read, shape in (rt.synchronize, "5,"), (second.numpy, "6,"):
        with pytest.raises(IndexError, match=shape):
            read()


def test_faults_are_told_apart_among_more_launches_than_a_report_holds(ones):
    x, sound, outs = ones(), ones(), ones((70, 4))
    for out in outs:
        elsewhere(shift.over(4), x, out, 1)
    for i in range(2100):
        shift.over(1)(x, sound, i % 2)
        copy.over(1)(x, sound)
    assert sound.numpy().all()
    for out in outs:
        with pytest.raises(rt.KernelError):
            out.numpy()


def test_a_waiting_loop_runs_on_after_another_launch_has_failed(ones, device):
    @rt.kernel
    def count(total: rt.Tensor, at):
        while rt.atomic_add(total, at, 1) < 9:
            pass

    total = rt.zeros(1, rt.i32, device)
    shift.over(4)(ones(), ones(), 1)
    count.over(1)(total, 0)
    with pytest.raises(IndexError):
        rt.synchronize()
    assert total[0] == 10


PROGRAM = """
import multiprocessing, sys
import rooftile as rt

@rt.kernel
def validate(x: rt.Tensor):
    assert x[rt.position()] > 0

def work(read):
    validate.over(4)(rt.zeros(4, device=sys.argv[1]))
    try:
        read and rt.synchronize()
    except rt.KernelError:
        pass

for read in (True, False):
    worker = multiprocessing.get_context("fork").Process(target=work, args=(read,))
    worker.start()
    worker.join()
    print(worker.exitcode)
never_closed = open(sys.argv[2], "w")
never_closed.write("kept")
work(False)
"""


@needs_fork
def test_a_fault_that_nobody_reads_fails_the_process_and_loses_no_output(device, tmp_path):
    command = [sys.executable, "-c", PROGRAM, str(device), tmp_path / "file"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (1, ["0", "1"]), done.stderr
    assert done.stderr.count(f"KernelAssertionError on {device}, at exit") == 2
    assert (tmp_path / "file").read_text() == "kept"
