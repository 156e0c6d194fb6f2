"""While the caller's OpenMP threads spin, as after a torch op, they run its launches."""

import importlib.util
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from rooftile.backends.cpu import host

torch = importlib.util.find_spec("torch")
RUNTIME = torch and next(Path(torch.origin).parent.glob("lib/libgomp*"), None)

pytestmark = pytest.mark.skipif(
    not RUNTIME or host.usable_cores() < 2, reason="needs torch's GNU OpenMP and two cores"
)

OPENMP = f"""
import ctypes, os, signal, threading, time

def load_openmp():
    global omp
    omp = ctypes.CDLL({str(RUNTIME)!r}, os.RTLD_GLOBAL)
    omp.omp_set_num_threads(2)

def region(body=threading.get_ident):
    '''What `body` gives on each of the other threads of a parallel region.'''
    found = set()
    run = ctypes.CFUNCTYPE(None)(lambda: omp.omp_get_thread_num() and found.add(body()))
    omp.GOMP_parallel(run, None, 0, 0)
    return found

def in_child(action):
    if not (child := os.fork()):
        signal.alarm(60)
        print(action(), flush=True)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""
ROOFTILE = """
import numpy as np
import rooftile as rt
from tests.backends.cpu.handwritten import *

def until(attempt):
    '''A busy machine may keep a spinning thread off its core, and it is then not invited.'''
    deadline = time.monotonic() + 60
    while not (outcome := attempt()) and time.monotonic() < deadline:
        pass
    return bool(outcome)

def has_guest(threads=2):
    with rt.settings(threads=threads):
        team = region()
        met = threads_that_meet(threads)
    assert len(met) == threads
    return team <= met

def helpers():
    '''Those of many launches, over more time than it takes to find a team.'''
    return set().union(*(threads_that_meet(2) for _ in range(100))) - {threading.get_ident()}
"""


def run(*parts, **variables):
    env = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    env |= {"OMP_WAIT_POLICY": "active", "ROOFTILE_THREADS": "2", **variables}
    command = [sys.executable, "-W", "ignore", "-c", "".join(map(textwrap.dedent, parts))]
    root = Path(__file__).parents[3]
    env = {name: value for name, value in env.items() if value}
    done = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_guests_help_with_any_thread_counts_even_if_openmp_is_loaded_late():
    code = """
        helpers()
        load_openmp()
        team = region()
        print(until(has_guest), until(lambda: has_guest(threads=5)), region() == team)
        count, random = kernel(COUNT), np.random.default_rng(0)
        for _ in range(300):
            omp.omp_set_num_threads(int(random.choice([1, 2, 2, 2, 3])))
            if random.random() < 0.7:
                region()
            omp.omp_set_num_threads(int(random.choice([1, 2, 2, 2, 3])))
            counts = np.zeros(random.integers(1, 50_000), np.int64)
            with rt.settings(threads=int(random.integers(1, 5))):
                count((len(counts),), counts, 0)
            assert (counts == 1).all()
        omp.omp_set_num_threads(2)
        assert until(has_guest)
        omp.omp_set_num_threads(1)
        assert len(threads_that_meet(2)) == 2
        omp.omp_set_num_threads(2)
        omp.omp_pause_resource_all(1)  # the team's threads end, and the next region starts others
        print(len(helpers()), until(has_guest))
    """
    assert run(OPENMP, ROOFTILE, code) == ["True", "True", "True", "1", "True"]


def test_a_guest_rounds_as_the_caller_does_and_then_as_it_did_before():
    code = """
        import platform
        load_openmp()
        libm, toward_zero = ctypes.CDLL("libm.so.6"), 0xC00 << 12 * (platform.machine() != "x86_64")
        divide = kernel(MEET + '''
          %two = sitofp i64 %number to float
          %fifth = fdiv float %two, 10.0
          %place = getelementptr float, ptr %begun, i64 %i
          %beyond = getelementptr i64, ptr %place, i64 1
          store float %fifth, ptr %beyond
        ''')
        def fifth(two=np.float32(2)):
            return float(two / np.float32(10))
        team, nearest = region(), fifth()
        def attempt():
            cells = np.zeros(4, np.int64)
            libm.fesetround(toward_zero)
            divide((2,), cells, 2)
            libm.fesetround(0)
            assert (cells[3:].view(np.float32) == np.nextafter(np.float32(0.2), 0)).all()
            assert region(fifth) == {nearest}
            return team <= set(cells.tolist())
        print(until(attempt))
    """
    assert run(OPENMP, ROOFTILE, code) == ["True"]


def test_ctrl_c_and_a_fault_end_a_guest_s_endless_loop():
    code = """
        from tests.backends.cpu.test_interrupts import Interrupted, signal_once, strand_a_worker
        load_openmp()
        for fail in (False, True) * 3:
            strand_a_worker[2, 1].compile(np.zeros(1, np.int64), np.zeros(1), fail)
            assert until(has_guest)
            started = np.zeros(1, np.int64)
            try:
                with signal_once(started.any, *[lambda *_: None] * fail):
                    strand_a_worker[2, 1](started, np.zeros(1), fail)
            except (Interrupted, rt.KernelError) as error:
                print(isinstance(error, rt.KernelError))
    """
    assert run(OPENMP, ROOFTILE, code) == ["False", "True"] * 3


def test_a_child_launches_after_a_fork_with_a_team_whenever_rooftile_is_imported():
    code = f"""
        load_openmp()
        region()
        def import_and_launch():
            exec({ROOFTILE!r}, globals())
            return len(helpers())
        in_child(import_and_launch)
        exec({ROOFTILE!r})
        print(until(has_guest), flush=True)
        in_child(lambda: len(helpers()))
        print(until(has_guest))
    """
    assert run(OPENMP, code) == ["1", "True", "1", "True"]


def test_an_idle_runtime_is_left_with_no_team_so_a_child_can_use_it():
    code = """
        from concurrent.futures import ThreadPoolExecutor
        load_openmp()
        before = set(os.listdir("/proc/self/task"))
        print(len(helpers()), flush=True)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(helpers).result()
            print(until(lambda: len(set(os.listdir("/proc/self/task")) - before) == 2), flush=True)
        in_child(lambda: len(region()))
    """
    assert run(OPENMP, ROOFTILE, code) == ["1", "True", "1"]


@pytest.mark.parametrize("variable", [{"OMP_STACKSIZE": "256k"}, {"OMP_DYNAMIC": "true"}], ids=str)
def test_a_team_with_small_stacks_or_of_uncertain_size_is_not_invited(variable):
    code = """
        load_openmp()
        print(any(region() & threads_that_meet(2) for _ in range(200)))
    """
    assert run(OPENMP, ROOFTILE, code, **variable) == ["False"]


def test_the_workers_serve_again_once_the_team_sleeps():
    code = """
        load_openmp()
        team, (member,) = region(), region(threading.get_native_id)
        print(until(has_guest))
        until(lambda: open(f"/proc/self/task/{member}/stat").read().split()[2] == "S")
        time.sleep(0.001)
        print(len(helpers() - team), len(helpers() & team))
    """
    assert run(OPENMP, ROOFTILE, code, OMP_WAIT_POLICY="") == ["True", "1", "0"]


def test_ops_of_torch_and_ours_take_turns_on_several_python_threads():
    code = """
        from concurrent.futures import ThreadPoolExecutor
        import torch
        omp = ctypes.CDLL(None)
        torch.set_num_threads(2)
        @rt.kernel
        def add_one(x):
            x[rt.position()] += 1
        def take_turns(rounds):
            x = torch.zeros(200_000)
            for _ in range(rounds):
                add_one.over(len(x))(x.add_(2))
            return bool((x == 3 * rounds).all())
        print(take_turns(100), until(has_guest))
        with ThreadPoolExecutor(3) as pool:
            print(all(pool.map(take_turns, [100] * 3)), take_turns(100))
    """
    assert run(OPENMP, ROOFTILE, code, OMP_WAIT_POLICY="") == ["True"] * 4
