"""Checks Rooftile on an NVIDIA GPU, in under ten minutes and with no network.

Each group runs in processes of its own, so that a hang or a fault loses no other group. The report
is saved after every one.
"""

import argparse
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
GRACE_SECONDS = 3  # for pytest to say what had failed when it was interrupted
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
    return [*command, "-p", "no:cacheprovider"]


def _sanitized(tool, seconds, tests):
    # The bindings look up functions that a driver may lack, which is no error of ours.
    options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    return Group(tool, seconds, ["compute-sanitizer", *options, *tests], needs="compute-sanitizer")


def _bench(name, seconds):
    command = [sys.executable, "-m", "rooftile", "bench", "gpu", "--only", name]
    return Group(f"bench-{name}", seconds, command, shown=True)


def groups():
    """The simplest come first."""
    kernels, matmul = "tests/backends/cuda/kernel_cases.py", "tests/ops/test_matmul*.py"
    plans = "tests/ops/test_matmul_plans.py"
    tensor = "tensor or primitives"
    return [
        Group("device", 15, [sys.executable, "-c", _DEVICE], shown=True, vital=True),
        Group("kernels", 25, _pytest(kernels, only="", workers=False)),
        Group("conformance", 50, _pytest("tests/conformance")),
        Group("torch", 30, _pytest("tests/backends/cuda/torch_cases.py", only="", workers=False)),
        Group("random-kernels", 25, _pytest("tests/differential")),
        Group("tiles", 25, _pytest("tests/tile", only=f"cuda:0 and not ({tensor})")),
        Group("matmul", 55, _pytest(matmul, only=f"cuda:0 and not ({tensor})")),
        Group(
            "tensor-cores", 50, _pytest("tests/tile", "tests/ops", only=f"cuda:0 and ({tensor})")
        ),
        Group("ops", 50, _pytest("tests/ops", only=f"cuda:0 and not (matmul or {tensor})")),
        _bench("launch", 20),
        _bench("element-wise", 25),
        _bench("matmul", 100),
        _sanitized(
            "memcheck", 35, _pytest(kernels, plans, only="kernel_cases or each_variant_is_a")
        ),
        _sanitized("racecheck", 30, _pytest("tests/conformance/test_cooperation.py")),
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
    return "failed" if process.returncode or tested_nothing else "passed", text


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
        return report

    with tempfile.TemporaryDirectory() as store:
        paths = filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")])
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
        environment |= {"ROOFTILE_CACHE_DIR": store, "ALL_PLANS": "1", "COLUMNS": "120"}
        environment.pop("CI", None)  # under which the tests insist on WebGPU
        deadline = time.monotonic()
        save()
        for group in chosen:
            start, deadline = time.monotonic(), deadline + group.seconds
            log = folder / f"{group.name}.log"
            verdict, text = run_group(group, max(deadline - start, group.seconds), log, environment)
            last = text.rpartition("\n")[2].strip("= ").replace("|", "/")
            rows[group.name] = f"{verdict} | {time.monotonic() - start:.0f} | {last}"
            if group.shown:
                outputs.append(f"{group.name}:\n\n```text\n{text[-2500:]}\n```\n")
            save()
            print(f"{group.name}: {verdict}", flush=True)
            sound &= verdict in ("passed", "skipped")
            if group.vital and not sound:
                break
    print(f"\n{save()}\nThe report and each group's log are in {folder}")
    return sound


def main():
    known = groups()
    names = [group.name for group in known]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=names, help="may be repeated")
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "gpu-check")
    parser.add_argument("--patience", type=float, default=1, help="multiplies every time limit")
    options = parser.parse_args()
    chosen = [
        group._replace(seconds=group.seconds * options.patience)
        for group in known
        if group.vital or group.name in (options.only or names)
    ]
    return 0 if check(chosen, options.output) else 1


if __name__ == "__main__":
    sys.exit(main())
