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


def pytest_configure(config):
    """Keep tests away from the user's own store and settings."""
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
