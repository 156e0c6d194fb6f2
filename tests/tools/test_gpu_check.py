"""The logic of `make gpu-check`. Nothing here is a run on a GPU."""

import sys
import tarfile
import time
from pathlib import Path

import pytest

from rooftile.backends import cuda
from rooftile.bench.gpu import host, products, streams
from tests.backends.cuda.stand_in.process import python_on_stand_in
from tests.systems import needs_fork
from tools import gpu_check
from tools.gpu_check import Group


def python(code):
    return [sys.executable, "-S", "-c", code]


def verdicts(folder):
    lines = (folder / "report.md").read_text().splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines if line.startswith("| ")]
    return {row[0]: row[1] for row in rows[1:]}


def log_of(folder, group):
    assert sorted(path.name for path in folder.iterdir()) == ["logs.tar.gz", "report.md"]
    with tarfile.open(folder / "logs.tar.gz") as archive:
        return archive.extractfile(f"{group}.log").read().decode()


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] in "ZX"
    except OSError:
        return True


@needs_fork
def test_a_hang_or_a_crash_loses_no_other_group(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "GRACE_SECONDS", 0.1)
    stubborn = (
        "import os, signal, time; signal.signal(2, signal.SIG_IGN); "
        "os.fork() or print(os.getpid()); time.sleep(300)"
    )
    groups = [
        Group("hang", 2, python(stubborn)),
        Group("crash", 60, python("import os; os.kill(os.getpid(), 9)")),
        Group("absent", 1, ["no-such-program"], needs="no-such-program"),
        Group("last", 60, python(f"print(open({str(tmp_path / 'report.md')!r}).read())")),
    ]
    assert not gpu_check.check(groups, tmp_path)
    assert list(verdicts(tmp_path).values()) == ["timed out", "failed", "skipped", "passed"]
    so_far = log_of(tmp_path, "last")
    assert "| crash | failed" in so_far and "| last | not run" in so_far
    for child in log_of(tmp_path, "hang").split():
        assert any(has_ended(child) or time.sleep(0.1) for _ in range(100))


def test_a_group_whose_tests_were_all_skipped_has_not_passed(tmp_path):
    assert not gpu_check.check(
        [Group("idle", 60, [*python("print('3 skipped')"), "pytest"])], tmp_path
    )


def test_a_benchmark_with_a_wrong_case_has_not_passed(tmp_path):
    assert not gpu_check.check([Group("bench", 60, python("print('conv  FAILED: no')"))], tmp_path)


def test_tests_stop_starting_in_good_time_and_every_function_has_a_turn_first(tmp_path):
    (tmp_path / "test_many.py").write_text(
        "import os, pytest\n"
        "@pytest.mark.parametrize('n', range(9))\n"
        "def test_first(n): assert n == 0\n"
        "def test_last(): os.environ['GPU_CHECK_LAST_START'] = '0'\n"
    )
    command = [sys.executable, "-m", "pytest", "-p", "tools.time_share", tmp_path / "test_many.py"]
    assert gpu_check.check([Group("many", 600, command)], tmp_path / "out")
    assert verdicts(tmp_path / "out") == {"many": "passed, but 8 not started"}
    assert "2 passed" in log_of(tmp_path / "out", "many")


def test_every_benchmark_is_in_one_group():
    names = [*host.cases(), *streams.cases(), *products.cases(more=True)]
    wanted = [group.command[-1] for group in gpu_check.groups() if group.name.startswith("bench")]
    assert all(sum(part in name for part in wanted) == 1 for name in names)


def test_the_limits_add_up_to_less_than_ten_minutes():
    assert sum(group.seconds + gpu_check.GRACE_SECONDS for group in gpu_check.groups()) < 590


@pytest.mark.skipif(bool(cuda.find_devices()), reason="this machine has a GPU")
def test_with_no_gpu_it_stops_at_once_and_says_why(tmp_path):
    assert not gpu_check.check(gpu_check.groups(), tmp_path)
    first, *rest = verdicts(tmp_path).values()
    assert first == "failed" and set(rest) == {"not run"}
    assert "DeviceError" in (tmp_path / "report.md").read_text()


def test_on_the_stand_in_groups_pass_and_the_report_says_that_it_was_no_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "--every 1000")
    options = "--only", "conformance", "--patience", 20, "--output", tmp_path
    done = python_on_stand_in("tools/gpu_check.py", *options)
    assert done.returncode == 0, done.stdout + done.stderr
    assert verdicts(tmp_path) == {"device": "passed", "conformance": "passed"}
    assert "stand-in for the driver (no GPU)" in (tmp_path / "report.md").read_text()
