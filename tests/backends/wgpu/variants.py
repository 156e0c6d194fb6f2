"""The test adapter as other adapters: with less to offer, or in a process of its own."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

import rooftile as rt
from rooftile.backends.wgpu import adapters


def _device(connection):
    from rooftile.backends.wgpu.device import WgpuDevice  # which needs the extra

    return WgpuDevice("wgpu:0", connection)


def limited(**abilities):
    """A device with a pool and a queue of its own, that claims these abilities."""
    connection = rt.device("wgpu:0")._connection
    return _device(replace(connection, abilities=replace(connection.abilities, **abilities)))


@cache
def bare():
    """The adapter opened with no optional feature, so that its driver refuses any use of one."""
    return _device(adapters.connect(adapters.adapters()[0], features=()))


def needs_software_driver():
    if "llvmpipe" not in rt.device("wgpu:0").properties.model:
        pytest.skip("only Mesa's software driver can be set up in this way")


def needs_64_bits():
    if rt.f64 not in rt.device("wgpu:0").properties.dtypes:
        pytest.skip("this adapter has no 64-bit types")


def python(*args, **environment):
    """The finished process, which must have succeeded."""
    done = subprocess.run(
        [sys.executable, *args],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[3],
        env=os.environ | environment,
        timeout=280,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def calls_of(monkeypatch, owner, name):
    """A list that gains the arguments of each call to a method, which still runs."""
    calls, method = [], getattr(owner, name)

    def counted(*args, **kwargs):
        calls.append((args, kwargs))
        return method(*args, **kwargs)

    monkeypatch.setattr(owner, name, counted)
    return calls


@rt.kernel
def add(x: rt.Tensor, amount):
    x[rt.position()] += amount
