"""A pytest plugin for runs that are too slow to make in one go, as under an emulator.

`--record FILE` notes each test's outcome, and leaves out those that the file has as passed or
skipped. `--minutes N` takes the tests in a fixed, shuffled order and stops in time, so what has
run is a fair sample.
"""

import time
import zlib
from collections import Counter
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--record", type=Path, help="the file of outcomes")
    parser.addoption("--minutes", type=float, help="start no test after so long")
    parser.addoption("--no-sim", action="store_true", help="leave out the cases for the simulator")


def pytest_configure(config):
    config.pluginmanager.register(Record(config.option))


def _is_for_sim(item):
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return any(isinstance(value, str) and value.split(":")[0] == "sim" for value in values)


class Record:
    def __init__(self, options):
        self.options, self.path = options, options.record
        self.path.touch()
        lines = self.path.read_text(encoding="utf-8").splitlines()
        self.outcomes = {test: outcome for outcome, test in (line.split(" ", 1) for line in lines)}
        self.wanted = []
        self.started = self.outcome = None

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        if self.options.no_sim:
            items[:] = [item for item in items if not _is_for_sim(item)]
        self.wanted = [item.nodeid for item in items]
        items[:] = [i for i in items if self.outcomes.get(i.nodeid, "failed") == "failed"]
        if self.options.minutes:
            items.sort(key=lambda item: zlib.crc32(item.nodeid.encode()))
        self.started = time.monotonic()

    def pytest_runtest_logreport(self, report):
        if report.when == "setup" or not report.passed:
            self.outcome = report.outcome

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        if self.options.minutes and time.monotonic() - self.started > 60 * self.options.minutes:
            pytest.exit("the time is up", returncode=int(item.session.testsfailed > 0))
        done = yield
        self.outcomes[item.nodeid] = self.outcome
        with self.path.open("a", encoding="utf-8") as file:
            file.write(f"{self.outcome} {item.nodeid}\n")
        return done

    def pytest_sessionfinish(self, session, exitstatus):
        if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and self.wanted:
            session.exitstatus = pytest.ExitCode.OK  # they have all passed before

    def pytest_terminal_summary(self, terminalreporter):
        folders = {}
        for test in self.wanted:
            folder = test.split("::")[0].rpartition("/")[0]
            folders.setdefault(folder, Counter())[self.outcomes.get(test, "not run")] += 1
        terminalreporter.section("this run and the recorded ones")
        for folder, counts in folders.items():
            told = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
            terminalreporter.line(f"{folder}: {told}")
