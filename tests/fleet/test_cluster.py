"""On a real local Ray."""

import ipaddress
import os
import subprocess
import sys
import time
from contextlib import suppress
from types import SimpleNamespace
from unittest import mock

import pytest

from rooftile import Error
from rooftile.fleet import cluster
from tests.cli.commands import COMMAND, PROBLEMS, assert_serves_with_no_work


def descendants(run, psutil):
    """Each process that the run started, with its title."""
    for child in psutil.Process(run.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            yield child, " ".join(child.cmdline())


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.mark.skipif(sys.platform != "linux", reason="finds the worker by its title")
def test_a_local_ray_stays_on_loopback_and_survives_a_killed_worker(tmp_path):
    pytest.importorskip("ray")
    import psutil  # Ray brings it

    (file := tmp_path / "problems.csv").write_text(PROBLEMS)
    args = ("tune", file, "--ray", "--effort", "minimal", "--cache-dir", tmp_path / "store")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, *args], **pipes) as run:
        try:
            busy = []
            while not busy:
                assert run.poll() is None, run.stderr.read()
                time.sleep(0.05)
                started = list(descendants(run, psutil))
                busy = [
                    child for child, title in started if title.startswith("ray::_solve_problem")
                ]
            assert len(busy) == 1  # one problem at a time on the one CPU
            busy[0].kill()

            assert not any("dashboard.py" in title for _, title in started)
            addresses = []
            for child, _ in started:
                with suppress(psutil.NoSuchProcess):
                    ends = [end for c in child.net_connections() for end in (c.laddr, c.raddr)]
                    addresses += [end.ip for end in ends if end]
            assert addresses and all(map(is_loopback, addresses))
            out, err = run.communicate(timeout=600)
        finally:
            run.terminate()
    assert run.returncode == 0, err
    assert all(f"line {line}," in out for line in (2, 3, 4))
    assert_serves_with_no_work(tmp_path / "store", tmp_path / "shipped")


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ("cpu", [("old", {"num_cpus": 8}, "in(a,c)"), ("new", {"num_cpus": 64}, "in(b)")]),
        ("cuda", [("new", {"num_gpus": 1}, "in(b)")]),
    ],
)
def test_nodes_are_grouped_by_device_and_a_task_holds_a_whole_one(device, expected):
    def node(name, alive=True, **resources):
        return {"NodeID": name, "Alive": alive, "Resources": resources}

    def options(label_selector, **claims):
        identity = "new" if label_selector["ray.io/node-id"] == "in(b)" else "old"
        return SimpleNamespace(remote=lambda choices: identity)

    nodes = [node("head"), node("a", CPU=8), node("b", CPU=64, GPU=4), node("c", CPU=8)]
    ray = SimpleNamespace(
        nodes=lambda: [*nodes, node("gone", alive=False, CPU=8)],
        remote=lambda function: SimpleNamespace(options=options),
        get=lambda answer: answer,
    )
    assert cluster._placements(ray, {"device": device}) == [
        (identity, {**claim, "label_selector": {"ray.io/node-id": where}, "max_retries": 3})
        for identity, claim, where in expected
    ]


def test_ray_is_never_asked_to_ship_the_working_folder(monkeypatch):
    constants, seen = SimpleNamespace(RAY_ENABLE_UV_RUN_RUNTIME_ENV=True), []

    def init(*args, **options):
        seen.extend([os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"], *vars(constants).values()])

    ray = SimpleNamespace(_private=SimpleNamespace(ray_constants=constants), init=init)
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "1")
    cluster._join("auto")
    assert seen == ["0", False]


@pytest.mark.parametrize("fault", ["no hook", "hook unused", "no setting", "imported too early"])
def test_a_ray_that_cannot_be_kept_on_loopback_is_not_started(fault, monkeypatch):
    class Node:
        def start_api_server(self): ...

        def start_head_processes(self):
            self.start_api_server()

    constants = SimpleNamespace(ENABLE_RAY_CLUSTER=False)
    private = SimpleNamespace(node=SimpleNamespace(Node=Node), ray_constants=constants)
    init = mock.Mock()
    ray = SimpleNamespace(__version__="9.0", _private=private, init=init)
    monkeypatch.setitem(sys.modules, "ray", ray)
    with mock.patch.dict(os.environ):
        cluster._start_local()
        init.assert_called_once()
        if fault == "no hook":
            del Node.start_api_server
        elif fault == "hook unused":
            Node.start_head_processes = lambda self: None
        elif fault == "no setting":
            del constants.ENABLE_RAY_CLUSTER
        else:
            constants.ENABLE_RAY_CLUSTER = True
        with pytest.raises(Error, match=r"Ray 9\.0 .* not started"):
            cluster._start_local()
    init.assert_called_once()
