"""Deals problems to Ray workers. Ray does the scheduling and the retrying."""

from __future__ import annotations

import logging
import os
import secrets
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any
from unittest import mock

from rooftile.errors import DeviceError, Error
from rooftile.fleet.problems import Outcome, Problem, Solver, solve
from rooftile.runtime import registry
from rooftile.runtime.settings import current, settings
from rooftile.runtime.store import upkeep as store_upkeep
from rooftile.runtime.store.entry import Entry

LOCAL = "local"
_RETRIES = 3
_RESULTS = ("tuning", "ceiling")

# What this worker process has found so far: its later problems start from those neighbours.
_learnt: list[Entry] = []


def _on_worker(**choices: Any) -> AbstractContextManager[None]:
    # Ray sets this to a task's share of the cores, but results must serve a program that has all.
    os.environ.pop("OMP_NUM_THREADS", None)
    return settings(**choices)


def _identify(choices: dict[str, Any]) -> str:
    with _on_worker(**choices):
        return registry.device()._identity


def _solve_problem(
    problem: Problem, effort: str, choices: dict[str, Any], known: list[Entry]
) -> tuple[Outcome, list[Entry]]:
    """Runs on a worker, in a scratch store, and gives back what that store gained."""
    with tempfile.TemporaryDirectory() as scratch, _on_worker(cache_dir=scratch, **choices):
        store_upkeep.merge([*_learnt, *known])
        before = {entry.checksum for entry in store_upkeep.entries()}
        outcome = solve(problem, effort)
        gained = [entry for entry in store_upkeep.entries() if entry.checksum not in before]
    _learnt.extend(entry for entry in gained if entry.kind in _RESULTS)
    return outcome, gained


def _import_ray() -> Any:
    # Under `uv run`, Ray would copy the working folder to every node. It reads this on import.
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    try:
        import ray
    except ImportError:
        raise Error("--ray needs Ray: pip install 'rooftile[ray]'") from None
    with suppress(AttributeError):  # for a Ray that was imported before
        ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    return ray


def _require_confinement(ray: Any) -> None:
    """What keeps a local Ray on loopback is private to Ray, so another version may lack it."""
    try:
        node = ray._private.node.Node
        confined = (
            ray._private.ray_constants.ENABLE_RAY_CLUSTER is False
            and callable(node.start_api_server)
            and "start_api_server" in node.start_head_processes.__code__.co_names
        )
    except AttributeError:
        confined = False
    if not confined:
        raise Error(
            f"can't keep Ray {ray.__version__} from contacting other addresses, so it is not "
            "started. Start it yourself with `ray start --head`, and pass --ray auto"
        )


def _start_local() -> None:
    """Start a Ray that listens on loopback, and contacts no other address."""
    # Without this, Ray finds its own address by connecting a socket to a public DNS server, and
    # listens there. It reads the variable on import.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # A token for this run alone, or Ray would leave one in the user's home folder.
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex()
    ray = _import_ray()
    _require_confinement(ray)
    # With the dashboard and usage statistics both off, Ray still starts the dashboard's process,
    # which asks three cloud metadata addresses where it runs. No option stops that, and tasks
    # don't need the process. Ray's search for TPUs asks one of those addresses too.
    with mock.patch.object(ray._private.node.Node, "start_api_server"):
        try:
            ray.init(
                LOCAL,
                include_dashboard=False,
                resources={"TPU": 0},
                object_store_memory=2**28,
                logging_level=logging.ERROR,
                log_to_driver=False,
            )
        except Exception as problem:  # a slow start is a bare Exception
            raise Error(f"can't start a local Ray: {problem}") from None


def _join(address: str) -> None:
    ray = _import_ray()
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError, ImportError) as problem:
        raise Error(f"can't join the Ray cluster at {address}: {problem}") from None


@contextmanager
def ray_solver(address: str) -> Iterator[Solver]:
    """A solver that runs each problem once on each kind of device in the cluster."""
    if address == LOCAL:
        _start_local()
    else:
        _join(address)
    ray = _import_ray()
    try:
        choices: dict[str, Any] = {"device": current.device}
        if address == LOCAL:  # as many as a program that is started here would take
            choices["threads"] = registry.device("cpu").properties.cores
        elif current.threads:
            choices["threads"] = current.threads
        yield partial(_solve_all, ray, _placements(ray, choices), choices)
    finally:
        ray.shutdown()


def _claim(device: str, resources: dict[str, float]) -> tuple[str, float]:
    """What a task must hold to have a device to itself: a GPU, or else the node's every core."""
    if device.partition(":")[0] == "cuda":
        return "num_gpus", min(resources.get("GPU", 0), 1)
    return "num_cpus", resources.get("CPU", 0)


def _options(claim: tuple[str, float], nodes: Sequence[str]) -> dict[str, Any]:
    selector = {"ray.io/node-id": f"in({','.join(nodes)})"}
    return {claim[0]: claim[1], "label_selector": selector, "max_retries": _RETRIES}


def _placements(ray: Any, choices: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """For each kind of device, its identity and the task options that lead to one."""
    identify, asked = ray.remote(_identify), []
    for node in ray.nodes():
        claim = _claim(choices["device"], node["Resources"])
        if node["Alive"] and claim[1]:
            answer = identify.options(**_options(claim, [node["NodeID"]])).remote(choices)
            asked.append((node, claim, answer))
    if not asked:
        raise DeviceError(f"no node of the Ray cluster offers the device {choices['device']}")
    alike = defaultdict(list)
    for node, claim, answer in asked:
        try:
            alike[ray.get(answer), claim].append(node["NodeID"])
        except ray.exceptions.RayError as problem:
            raise DeviceError(
                f"the Ray node {node['NodeManagerAddress']} can't open {choices['device']}: "
                f"{_reason(problem)}. Every node needs this version of Rooftile"
            ) from None
    return [(identity, _options(claim, nodes)) for (identity, claim), nodes in alike.items()]


def _solve_all(
    ray: Any,
    placements: list[tuple[str, dict[str, Any]]],
    choices: dict[str, Any],
    problems: Sequence[Problem],
    effort: str,
) -> Iterator[Outcome]:
    task, pending = ray.remote(_solve_problem), {}
    results = store_upkeep.entries(_RESULTS)
    for identity, options in placements:
        known = ray.put([entry for entry in results if entry.device == identity])
        for problem in problems:
            future = task.options(**options).remote(problem, effort, choices, known)
            pending[future] = (problem, identity)
    while pending:
        (future,), _ = ray.wait(list(pending))
        problem, identity = pending.pop(future)
        try:
            outcome, gained = ray.get(future)
        except ray.exceptions.RayError as failure:
            outcome, gained = Outcome(problem, identity, 0.0, 0, _reason(failure)), []
        store_upkeep.merge(gained)  # at once, so that a killed run can resume
        yield outcome


def _reason(failure: Exception) -> str:
    return str(getattr(failure, "cause", None) or failure)
