import gc
import os
import shutil
import sys
import tempfile

import pytest
from hypothesis import settings

from rooftile.ir.passes import pipeline

pytest_plugins = ["tests.extras"]
pipeline.VERIFY = True

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--store", help="a folder that keeps compiled kernels for the next run")
    parser.addoption("--long", choices=["too", "only", "no"], default="too", help="the long tests")


def pytest_collection_modifyitems(config, items):
    def is_long(item):
        marks = item.iter_markers("long")
        return any(all(part in item.name for part in mark.args) for mark in marks)

    if (wanted := config.getoption("long")) != "too":
        items[:] = [item for item in items if is_long(item) == (wanted == "only")]


def pytest_configure(config):
    """Keep tests away from the user's own store and settings."""
    config.addinivalue_line(
        "markers", "long(part): it takes long, or its cases with this in their id"
    )
    for name in [name for name in os.environ if name.startswith("ROOFTILE_")]:
        del os.environ[name]
    if not (folder := config.getoption("store")):
        folder = tempfile.mkdtemp(prefix="rooftile-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ["ROOFTILE_CACHE_DIR"] = folder


@pytest.fixture(autouse=True)
def recursion_limit_restored():
    """Some libraries raise it for good, as torch.compile does."""
    limit = sys.getrecursionlimit()
    yield
    sys.setrecursionlimit(limit)


@pytest.fixture
def no_collector():
    """A collection runs other code, such as hypothesis's callback, at any allocation."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def empty_store(tmp_path, monkeypatch):
    """An empty store, for this process and the ones that it starts."""
    monkeypatch.setenv("ROOFTILE_CACHE_DIR", str(tmp_path / "store"))
    return tmp_path / "store"
