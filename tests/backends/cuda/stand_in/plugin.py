"""The pytest plugin that `__main__.py` adds. It fails a test in which a driver's rule is broken.

The stand-in takes the driver's place in the whole process, so it always gets one of its own.
"""

import pytest

from tests.backends.cuda.stand_in.installed import STAND_IN


def pytest_addoption(parser):
    parser.addoption("--every", type=int, default=1, help="run only one test in this many")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    items[:] = items[:: config.getoption("every")]


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line("cuda:0 was a stand-in for the driver: nothing ran on a GPU")


@pytest.fixture(autouse=True)
def stand_in():
    yield STAND_IN
    complaints, STAND_IN.complaints = STAND_IN.complaints, []
    assert not complaints, "\n".join(complaints)
    assert not STAND_IN.thread.contexts, "a context was left current"
