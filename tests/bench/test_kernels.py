"""The kernels suite at tiny sizes: every contender's answers, and figures that fit together."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

from rooftile.bench import kernels
from rooftile.bench.kernels import costs, with_rooftile
from rooftile.bench.kernels.cases import CASES
from rooftile.bench.kernels.workloads import WORKLOADS
from rooftile.cli import bench
from rooftile.errors import Error

pytest.importorskip("numba")
pytest.importorskip("threadpoolctl")

SMALL = [replace(case, size=10_007 if case.size > 10_000 else 200) for case in CASES]
each_case = pytest.mark.parametrize("case", SMALL, ids=lambda case: case.name)


def results(capsys, only):
    bench._show("kernels", only, more=False, as_json=True)
    return json.loads(capsys.readouterr().out)


@each_case
def test_rooftile_and_each_installed_peer_agree_with_numpy(case):
    modules = {"rooftile": with_rooftile, **kernels.start_peers()}
    case.check({name: getattr(m, case.name) for name, m in modules.items()}, case.arguments())


@each_case
def test_a_kernel_that_does_nothing_is_caught_after_one_that_is_right(case):
    contenders = {"right": getattr(with_rooftile, case.name), "idle": lambda *args: None}
    with pytest.raises(Error, match=rf"idle got \d+ of \d+ elements of {case.name} wrong"):
        case.check(contenders, case.arguments())


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_a_workload_agrees_with_its_loops_in_cpython_and_an_idle_kernel_is_caught(workload):
    workload = replace(workload, size=6 if workload.size < 5000 else 50)
    found = kernels.kernels_for(workload, ["numba"])
    loops = getattr(found["numba"], "py_func", found["numba"])  # which need no compiling

    def with_wide_bytes(*args):  # as Numba computes on them
        *inputs, out = args
        return loops(*(x.astype(int) if np.asarray(x).dtype == "u1" else x for x in inputs), out)

    found["numba"] = with_wide_bytes
    workload.check(found, workload.arguments())
    with pytest.raises(Error, match=f"idle and Numba disagree on {workload.name}"):
        workload.check({**found, "idle": lambda *args: None}, workload.arguments())


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_each_further_peer_that_is_installed_agrees_on_a_workload(workload):
    peers = kernels.start_peers()
    if len(peers) == 1:
        pytest.skip("Taichi, Warp and Halide are not installed")
    workload = replace(workload, size=workload.size // 10)
    workload.check(kernels.kernels_for(workload, peers), workload.arguments())


def test_nan_is_a_wrong_answer():
    with pytest.raises(Error, match="nan got"):
        SMALL[0].check({"nan": lambda a, x, y: y.fill(np.nan)}, SMALL[0].arguments())


@each_case
def test_numba_computes_in_f32(case):
    kernel = getattr(kernels.start_peers()["numba"], case.name)
    kernel(*case.arguments())
    (code,) = kernel.inspect_llvm().values()
    assert not re.search(r"= (fadd|fsub|fmul|fdiv)[^%]* double", code)


def test_a_streaming_kernel_is_held_to_numba_and_to_the_bandwidth(monkeypatch, capsys):
    monkeypatch.setattr(kernels, "CASES", SMALL)
    found = results(capsys, "saxpy")
    (case,), summary = found["cases"], found["summary"][0]
    assert case["least"] <= case["over_numba"] <= case["greatest"]
    assert case["share_of_bandwidth"] > 0
    assert (summary["peer"], summary["least"]) == ("numba", case["over_numba"])


def test_conjugate_gradients_solve_the_grid_and_are_held_to_numba(monkeypatch, capsys):
    from rooftile.bench.kernels import solver

    b, work = solver.problem(20)
    x = solver.solve(solver.with_rooftile, b, work)
    line = 2 * np.eye(20) - np.eye(20, k=1) - np.eye(20, k=-1)
    laplacian = np.kron(line, np.eye(20)) + np.kron(np.eye(20), line)
    expected = np.linalg.solve(laplacian, b[1:-1, 1:-1].ravel())
    np.testing.assert_allclose(x[1:-1, 1:-1].ravel(), expected, atol=1e-3)
    monkeypatch.setattr(solver, "SIDES", (20,))
    monkeypatch.delitem(solver.WITH_NUMBA, "parallel")  # which takes seconds to compile
    (row,) = results(capsys, "gradients")["solver"]
    assert row["side"] == 20 and 0 < row["least"] <= row["over_numba"] <= row["greatest"]


@pytest.mark.long
def test_each_cost_is_measured(monkeypatch, capsys):
    monkeypatch.setattr(kernels, "CASES", [])
    monkeypatch.setattr(kernels, "WORKLOADS", [])
    monkeypatch.setattr("rooftile.bench.kernels.solver.SIDES", ())
    for name in ("FIRST_CALL_SIZE", "SHORT_STEPS", "REPEATS"):
        monkeypatch.setattr(costs, name, 1)
    monkeypatch.setattr(costs, "MANY_LAUNCHES", 100_000)
    launch, first_call, longer, memory = results(capsys, "")["costs"]
    assert all(row["rooftile"] > 0 and row["numba"] > 0 for row in (launch, first_call))
    assert longer["rooftile"] > 0
    assert memory.get("rooftile", 0) < 400  # kB: a leak of one word a launch is twice that
