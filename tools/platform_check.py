"""Runs the tests on the processors, systems and versions that Rooftile claims.

It needs x86-64 Linux and micromamba, and installs everything else under .tools/platforms. A part
installs the wheel, and tests what was installed. docs/platforms.md says what each part shows.
"""

from __future__ import annotations

import argparse
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import wine

ROOT = Path(__file__).resolve().parent.parent
FOLDER = (ROOT / ".tools").resolve() / "platforms"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

# The packages from conda-forge, whose torch for a CPU is far smaller than PyPI's with CUDA.
PYTHONS = {
    "3.12": ["python=3.12", "pytorch=2.13=cpu_generic*"],
    "3.13": ["python=3.13", "pytorch=*=cpu_generic*"],
    "3.14": ["python=3.14", "pytorch=*=cpu_generic*"],
    "3.14t": ["python-freethreading=3.14"],
    "3.15": ["python=3.15"],
}
TEST_TOOLS = [
    *("pytest", "hypothesis", "expecttest", "mpmath", "scipy", "threadpoolctl"),
    *("cloudpickle", "joblib", "ipython", "matplotlib", "build", "setuptools"),
]

ARM_PYTHON = "3.12"
ARM_TORCH = "torch==2.9.1"  # later ones bring CUDA with them
# The part, and the processor that qemu plays for its kernels.
ARM_CORES = {
    "neon": "neoverse-n1",  # with dot products, half floats and one-instruction atomics
    "neon-plain": "cortex-a53",  # with none of those
    "neon-sve": "neoverse-v1",  # on which LLVM may use SVE for what NEON lacks
}
KERNEL_TESTS = [
    *("--no-sim", "tests/conformance", "tests/differential", "tests/ops"),
    *(f"tests/backends/cpu/test_{name}.py" for name in ("byte_products", "irregular", "updates")),
    *(f"tests/backends/cpu/test_{name}.py" for name in ("codegen", "codegen_fuzz", "long_kernels")),
    # These only compile, or simulate a GPU.
    *(f"--ignore-glob=*/test_{name}.py" for name in ("*_matrices", "*_sass", "*_neon", "cubins")),
    *(f"--ignore-glob=*/test_matmul_{name}.py" for name in ("tensor", "scaled")),
]

# Where the test extra must resolve, by uv's names.
SYSTEMS = [
    "x86_64-manylinux_2_28",
    "aarch64-manylinux_2_28",
    "aarch64-apple-darwin",
    "x86_64-pc-windows-msvc",
]
RESOLVED_PYTHONS = ["3.11", "3.12", "3.13", "3.14", "3.15"]


@dataclass(frozen=True)
class Options:
    resume: bool
    minutes: float | None
    tests: list[str]


def environment(**variables: str) -> dict[str, str]:
    """Without the caller's PYTHONPATH, so that Python finds only what is installed."""
    dropped = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "REQUIRE_EXTRAS")
    return {name: value for name, value in os.environ.items() if name not in dropped} | variables


def run(*command: object, keep: Sequence[int] = (), **variables: str) -> None:
    words = [str(word) for word in command]
    subprocess.run(words, cwd=ROOT, env=environment(**variables), pass_fds=keep, check=True)


def conda(name: str, *packages: str, platform: str = "linux-64") -> Path:
    """An environment with these packages from conda-forge, made once."""
    prefix, wanted = FOLDER / name, " ".join(packages)
    stamp = prefix / "packages.txt"
    if not stamp.exists() or stamp.read_text() != wanted:
        shutil.rmtree(prefix, ignore_errors=True)
        channel = ("--override-channels", "--channel=conda-forge", f"--platform={platform}")
        run("micromamba", "create", "--yes", "--quiet", "--prefix", prefix, *channel, *packages)
        stamp.write_text(wanted)
    return prefix


def tool(name: str) -> Path:
    return conda("tools", "uv", "actionlint", "shellcheck") / "bin" / name


def uv(*arguments: object, **variables: str) -> None:
    command = [str(word) for word in (tool("uv"), "--quiet", "--system-certs", *arguments)]
    subprocess.run(
        command, cwd=ROOT, env=environment(**variables), stdout=subprocess.DEVNULL, check=True
    )


@cache
def wheel() -> Path:
    """Built from a copy, so that it takes nothing stale from the checkout's build folder."""
    with tempfile.TemporaryDirectory() as copy:
        ignored = shutil.ignore_patterns("__pycache__", "*.egg-info")
        shutil.copytree(ROOT / "src", Path(copy, "src"), ignore=ignored)
        for name in ("pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(ROOT / name, copy)
        uv("build", "--wheel", "--python", sys.executable, "--out-dir", FOLDER / "dist", copy)
    return FOLDER / "dist" / f"rooftile-{PROJECT['version']}-py3-none-any.whl"


def install(python: Path, *arguments: object) -> None:
    options = ("--only-binary=:all:", "--reinstall-package=rooftile")
    uv("pip", "install", "--python", python, *options, wheel(), *arguments)


def demo(part: str, *python: object, **variables: str) -> None:
    command = "from rooftile.cli import main; main()"
    variables["ROOFTILE_CACHE_DIR"] = str(FOLDER / "stores" / part)
    run(*python, "-c", command, "demo", "--size=64", **variables)


def pytest(part: str, options: Options, tests: Sequence[str]) -> list[object]:
    """The arguments of a Python that runs the tests."""
    return ["-m", "pytest", "-q", "-rfEs", *pytest_options(part, options, tests)]


def pytest_options(part: str, options: Options, tests: Sequence[str]) -> list[str]:
    record = FOLDER / "records" / f"{part}.txt"
    record.parent.mkdir(parents=True, exist_ok=True)
    if not options.resume:
        record.unlink(missing_ok=True)
    words = ["-p", "no:cacheprovider", "--continue-on-collection-errors"]
    words += ["-p", "tests.platforms.record", f"--record={record}"]
    words += [f"--store={FOLDER / 'stores' / part}"]
    words += [f"--minutes={options.minutes}"] if options.minutes else []
    return [*words, *(options.tests or tests)]


def is_resumed(part: str, options: Options) -> bool:
    return options.resume and (FOLDER / "records" / f"{part}.txt").exists()


@cache
def native_python(version: str) -> Path:
    python = conda(version, *PYTHONS[version]) / "bin" / "python"
    install(python, *TEST_TOOLS)
    return python


def check_python(part: str, options: Options) -> None:
    python = native_python(part)
    if not is_resumed(part, options):
        demo(part, python)
    run(python, *pytest(part, options, ["tests"]))


def check_lowest(options: Options) -> None:
    """Each dependency at the very version that pyproject.toml names, on the oldest Python."""
    extras = PROJECT["optional-dependencies"]
    needs = [*PROJECT["dependencies"], *(n for x in extras if x != "test" for n in extras[x])]
    pins = {need.replace(">=", "==", 1) for need in needs}
    (torch,) = (pin for pin in pins if pin.startswith("torch=="))
    oldest = PROJECT["requires-python"].replace(">=", "python=")
    # PyPI's torch for Linux is a CUDA build of several gigabytes.
    python = conda("lowest", oldest, f"py{torch}=cpu_generic*") / "bin" / "python"
    for_cuda = ("cuda-toolkit[cudart,cccl,crt]", "nvidia-cuda-nvdisasm", "nvidia-cuda-cuobjdump")
    install(python, *sorted(pins - {torch}), *TEST_TOOLS, *for_cuda, "psutil")
    if not is_resumed("lowest", options):
        demo("lowest", python)
    run(python, *pytest("lowest", options, ["tests"]))


def arm_python(core: str) -> tuple[list[Path], dict[str, str]]:
    """The command that starts it on this processor, and the variables that it needs."""
    packages = (f"python={ARM_PYTHON}", "sysroot_linux-aarch64=2.28", "libstdcxx")
    prefix = conda("arm", *packages, platform="linux-aarch64")
    site = prefix / "lib" / f"python{ARM_PYTHON}" / "site-packages"
    abroad = ("--python-platform=aarch64-manylinux_2_28", "--target", site)
    install(native_python(ARM_PYTHON), *abroad, *TEST_TOOLS, ARM_TORCH)
    # This qemu also runs the programs that an emulated one starts, so the kernel needs no set-up.
    qemu = conda("qemu", "qemu-execve-aarch64") / "bin" / "qemu-execve-aarch64"
    return [qemu, prefix / "bin" / "python"], {
        "QEMU_CPU": core,
        "QEMU_EXECVE": str(qemu),
        "QEMU_LD_PREFIX": str(prefix / "aarch64-conda-linux-gnu" / "sysroot"),
    }


def check_arm(options: Options) -> None:
    """Everything is emulated, Python and LLVM included."""
    python, emulation = arm_python(ARM_CORES["neon"])
    if not is_resumed("arm", options):
        demo("arm", *python, **emulation)
    tests = [*KERNEL_TESTS, "tests/backends/cpu", "tests/runtime"]
    run(*python, *pytest("arm", options, tests), **emulation)


def check_neon(part: str, options: Options) -> None:
    """Only the kernels and the thread pool are emulated."""
    python, emulation = arm_python(ARM_CORES[part])
    asking, serving = socket.socketpair()
    with serving:
        command = f"from tests.platforms.remote import serve; serve({serving.fileno()})"
        variables = environment(ROOFTILE_CACHE_DIR=str(FOLDER / "stores" / part), **emulation)
        server = subprocess.Popen(
            [*python, "-c", command], cwd=ROOT, env=variables, pass_fds=[serving.fileno()]
        )
    with server, asking:
        remote = ("-p", "tests.platforms.remote", f"--remote={asking.fileno()}")
        tests = pytest(part, options, KERNEL_TESTS)
        run(native_python(ARM_PYTHON), *tests, *remote, keep=[asking.fileno()])


def check_extras(_: Options) -> None:
    """Whether `make test` would find a wheel of everything. Nothing is installed."""
    for system in SYSTEMS:
        for version in RESOLVED_PYTHONS:
            print(f"The test extra, for Python {version} on {system}", flush=True)
            where = (f"--python-platform={system}", f"--python-version={version}")
            wanted = ("--only-binary=:all:", "--extra=test", "pyproject.toml")
            command = ("pip", "compile", "--python", sys.executable, *where, *wanted)
            uv(*command, MACOSX_DEPLOYMENT_TARGET="14.0")


def check_wine(options: Options) -> None:
    run(sys.executable, "tools/wine.py", "check", *pytest_options("wine", options, wine.SUITES))


def check_workflow(_: Options) -> None:
    workflows = (ROOT / ".github" / "workflows").glob("*.yml")
    run(tool("actionlint"), f"-shellcheck={tool('shellcheck')}", *workflows)


PARTS: dict[str, Callable[[Options], None]] = {
    "workflow": check_workflow,
    "extras": check_extras,
    "lowest": check_lowest,
    **{part: partial(check_python, part) for part in PYTHONS},
    "wine": check_wine,
    **{part: partial(check_neon, part) for part in ARM_CORES},
    "arm": check_arm,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default, all")
    parser.add_argument("--minutes", type=float, help="test a fixed sample of about so long a part")
    parser.add_argument("--resume", action="store_true", help="leave out what passed last time")
    parser.add_argument("--tests", default="", help="pytest's arguments, in place of a part's own")
    given = parser.parse_args()
    if unknown := [part for part in given.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}: there are {', '.join(PARTS)}")
    if (sys.platform, os.uname().machine if hasattr(os, "uname") else "") != ("linux", "x86_64"):
        parser.error("this check runs on x86-64 Linux. On another system, run the tests themselves")
    if not shutil.which("micromamba"):
        parser.error("micromamba is not installed, and it brings the other Pythons")

    options = Options(given.resume, given.minutes, shlex.split(given.tests))
    failures = {}
    for part in given.parts or PARTS:
        print(f"\n== {part}", flush=True)
        try:
            PARTS[part](options)
        except subprocess.CalledProcessError as error:
            failures[part] = f"FAILED with status {error.returncode}: {shlex.join(error.cmd)}"
    print()
    for part in given.parts or PARTS:
        print(f"{part}: {failures.get(part, 'passed')}")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
