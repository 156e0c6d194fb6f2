"""A pytest plugin for `gpu_check.py`, with which a group of tests ends before its time is up.

No test starts after the time GPU_CHECK_LAST_START. So that those left out are the least telling,
every test function has its first case run before any has its second.
"""

import os
import time
from collections import Counter

import pytest

OUT_OF_TIME = "out of time"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    cases, functions, turns = Counter(), Counter(), {}
    for item in items:
        cases[function := (item.path, item.originalname)] += 1
        functions[item.path] += cases[function] == 1
        turns[item] = cases[function], functions[item.path]
    items.sort(key=turns.get)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    if time.time() > float(os.environ["GPU_CHECK_LAST_START"]):
        pytest.skip(OUT_OF_TIME)


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    if count := sum(OUT_OF_TIME in str(report.longrepr) for report in skipped):
        terminalreporter.write_line(f"{count} not started")
