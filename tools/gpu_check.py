"""Checks Rooftile on an NVIDIA GPU, in under ten minutes and with no network.

Each group runs in processes of its own, so that a hang or a fault loses no other group. The report
and the archive of logs are saved after every one.
"""

import argparse
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
GRACE_SECONDS = 3  # for pytest to say what had failed when it was interrupted
STARTING_SHARE = 0.7  # of a group's time. The rest is for the tests that are running by then
MOST_WORKERS = 12  # each has a context, which takes device memory

_DEVICE = """
import numpy as np, rooftile as rt
from rooftile.backends.cuda import toolkit
device = rt.device("cuda:0")
print(f"{device._identity}, NVRTC {toolkit.version()}", flush=True)
assert rt.asarray(np.arange(5), device).numpy().tolist() == [0, 1, 2, 3, 4]
"""


class Group(NamedTuple):
    name: str
    seconds: float  # its share of the time. It also gets what earlier groups have left over
    command: list[str]
    shown: bool = False  # whether its output belongs in the report
    vital: bool = False  # whether the rest is pointless if it fails
    needs: str = ""  # a program without which it is skipped


def _pytest(*patterns, only="cuda:0", workers=True):
    paths = [str(path.relative_to(ROOT)) for each in patterns for path in sorted(ROOT.glob(each))]
    command = [sys.executable, "-m", "pytest", *paths, "-k", only, "-v", "--tb=short"]
    count = min(os.cpu_count() or 1, MOST_WORKERS)
    if workers and count > 2 and importlib.util.find_spec("xdist"):
        command += ["-n", str(count)]
    return [*command, "-p", "no:cacheprovider", "-p", "tools.time_share"]


def _sanitized(tool, seconds, tests):
    # The bindings look up functions that a driver may lack, which is no error of ours.
    options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    return Group(tool, seconds, ["compute-sanitizer", *options, *tests], needs="compute-sanitizer")


def _bench(name, seconds, tuned):
    command = [sys.executable, "-m", "rooftile", "bench", "gpu", "--only", f"{name}:"]
    return Group(f"bench-{name}", seconds, command + ["--more"] * tuned, shown=True)


def groups(tuned=False):
    """The simplest come first."""

    def cases(*names, workers=True):
        return _pytest(
            *(f"tests/backends/cuda/{n}_cases.py" for n in names), only="", workers=workers
        )

    def tests(name, seconds, *patterns, only):
        return Group(name, seconds, _pytest(*patterns, only=f"cuda:0 and {only}"))

    kernels, plans = "tests/backends/cuda/kernel_cases.py", "tests/ops/test_matmul_plans.py"
    products = "test_matmul_tensor or primitives"
    others = "matrices or test_matmul_scaled"  # attention, convolution, fp8 and narrow weights
    benches = {"host": 15, "tensors": 15, "element-wise": 15, "rows": 15, "matmul": 40}
    benches |= {"narrow": 20, "attention": 30, "conv": 25}
    return [
        Group("device", 10, [sys.executable, "-c", _DEVICE], shown=True, vital=True),
        Group("kernels", 20, cases("kernel", "list", "fault")),
        Group("conformance", 30, _pytest("tests/conformance")),
        Group("torch", 25, cases("torch", workers=False)),
        Group("random-kernels", 15, _pytest("tests/differential")),
        tests("tiles", 20, "tests/tile", only=f"not ({products})"),
        tests("matmul", 25, "tests/ops/test_matmul*.py", only=f"not ({products} or {others})"),
        tests("tensor-cores", 40, "tests/tile", "tests/ops", only=f"({products})"),
        tests("tensor-core-ops", 40, "tests/ops", only=f"({others})"),
        tests("ops", 30, "tests/ops", only=f"not (test_matmul or {others})"),
        Group("faults", 15, cases("carrying")),
        Group("tuner", 20, _pytest("tests/tune/cuda_cases.py", only="not capture")),
        *(_bench(name, seconds, tuned) for name, seconds in benches.items()),
        _sanitized(
            "memcheck", 30, _pytest(kernels, plans, only="kernel_cases or each_variant_is_a")
        ),
        _sanitized("racecheck", 25, _pytest("tests/conformance/test_cooperation.py")),
    ]


def _wait(process, seconds):
    """Whether it ended in time. Either way, nothing that it started is left running."""
    try:
        process.wait(seconds)
        return True
    except subprocess.TimeoutExpired:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGINT)
            process.wait(GRACE_SECONDS)
        return False
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def run_group(group, seconds, log, environment):
    """The verdict, and what it printed."""
    if group.needs and not shutil.which(group.needs):
        return "skipped", f"{group.needs} is not installed"
    environment = environment | {
        "GPU_CHECK_LAST_START": str(time.time() + STARTING_SHARE * seconds)
    }
    with log.open("w") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        process = subprocess.Popen(
            group.command, cwd=ROOT, env=environment, start_new_session=True, **streams
        )
        ended = _wait(process, seconds)
    text = log.read_text(errors="replace").strip()
    if not ended:
        return "timed out", text
    tested_nothing = "pytest" in group.command and not re.search(r"\b\d+ passed", text)
    if process.returncode or tested_nothing or re.search(r"\bFAILED\b", text):
        return "failed", text
    left_out = re.search(r"^\d+ not started$", text, re.M)
    return f"passed, but {left_out[0]}" if left_out else "passed", text


def check(chosen, folder):
    """Whether no group failed."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = {group.name: "not run | |" for group in chosen}
    outputs, sound = [], True

    def save():
        table = [f"| {name} | {row} |" for name, row in rows.items()]
        heading = ["| Group | Result | Seconds | Last line |", "|---|---|---|---|"]
        report = "\n".join([*outputs, *heading, *table, ""])
        (folder / "report.md").write_text(report)
        with tarfile.open(folder / "logs.tar.gz", "w:gz") as archive:
            for log in sorted(Path(logs).iterdir()):
                archive.add(log, log.name)
        return report

    with tempfile.TemporaryDirectory() as store, tempfile.TemporaryDirectory() as logs:
        paths = filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")])
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
        environment |= {"ROOFTILE_CACHE_DIR": store, "ALL_PLANS": "1", "COLUMNS": "160"}
        environment.pop("CI", None)  # under which the tests insist on WebGPU
        deadline = time.monotonic()
        save()
        for group in chosen:
            start, deadline = time.monotonic(), deadline + group.seconds
            log = Path(logs, f"{group.name}.log")
            verdict, text = run_group(group, max(deadline - start, group.seconds), log, environment)
            last = text.rpartition("\n")[2].strip("= ").replace("|", "/")
            rows[group.name] = f"{verdict} | {time.monotonic() - start:.0f} | {last}"
            if group.shown:
                outputs.append(f"{group.name}:\n\n```text\n{text[-2500:]}\n```\n")
            save()
            print(f"{group.name}: {verdict}", flush=True)
            sound &= verdict.startswith(("passed", "skipped"))
            if group.vital and not sound:
                break
        print(f"\n{save()}\nreport.md and logs.tar.gz are in {folder}")
    return sound


def main():
    names = [group.name for group in groups()]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=names, help="may be repeated")
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "gpu-check")
    parser.add_argument("--patience", type=float, default=1, help="multiplies every time limit")
    parser.add_argument(
        "--tuned", action="store_true", help="tune the benchmarks' ops: add patience"
    )
    options = parser.parse_args()
    chosen = [
        group._replace(seconds=group.seconds * options.patience)
        for group in groups(options.tuned)
        if group.vital or group.name in (options.only or names)
    ]
    return 0 if check(chosen, options.output) else 1


if __name__ == "__main__":
    sys.exit(main())
