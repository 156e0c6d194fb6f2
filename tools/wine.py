"""Runs Rooftile on a Windows Python, under Wine on x86-64 Linux.

    python tools/wine.py check                    # the wheel, the demo, and the tests
    python tools/wine.py check tests/conformance  # with only these tests
    python tools/wine.py python script.py         # anything, on the checkout's source

It needs micromamba, and Wine, which it installs with apt if it may. The first run downloads
Python and its packages into the folder.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).absolute().parent.parent
VERSION = "3.12"
# pip reads markers for the system that it runs on. So it would leave out colorama, and give torch
# Linux's libraries: torch is installed by itself, and the second line is what it needs.
TEST_PACKAGES = """
    pip colorama pytest hypothesis mpmath scipy threadpoolctl cloudpickle
    filelock fsspec jinja2 networkx setuptools sympy typing-extensions
""".split()
TYPER = "typer<0.27"  # later ones may bring pydantic, which needs a library that Wine 8 lacks
SUITES = ["tests/conformance", "tests/ops", "tests/backends/cpu", "tests/runtime"]


def run(*command, **options):
    subprocess.run([str(word) for word in command], check=True, **options)


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


def requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    tested = [line.partition(";")[0] for line in extras["test"]]
    torch = next(line for line in tested if line.startswith("torch"))
    nvidia = [line for line in tested if line.startswith(("cuda-", "nvidia-"))]
    return [*project["dependencies"], *extras["cuda"], *nvidia, *TEST_PACKAGES, TYPER], torch


def install_wine():
    if os.geteuid() or not shutil.which("apt-get"):
        sys.exit("error: Wine is missing. On Debian: sudo apt-get install wine64 wine")
    run("apt-get", "update")
    run("apt-get", "install", "--yes", "--no-install-recommends", "wine64", "wine")


class Wine:
    def __init__(self, folder):
        self.folder, self.home = folder, folder / "python"
        paths = self.home, self.home / "Library/bin", self.home / "Scripts"
        # This Python lacks some extras: wgpu's library does not load under Wine 8.
        kept = [name for name in os.environ if not name.startswith(("PYTHON", "REQUIRE_EXTRAS"))]
        self.environment = {name: os.environ[name] for name in kept} | {
            "WINEPREFIX": str(folder / "prefix"),
            "WINEDEBUG": "-all",
            # No Mono, Gecko, debugger or polling for joysticks. And Microsoft's C and C++
            # libraries: with Wine's, an exception inside torch damages the heap.
            "WINEDLLOVERRIDES": "mscoree=;mshtml=;winedbg.exe=d;winebus.sys=d;"
            "ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b",
            "KMP_AFFINITY": "disabled",  # or torch's OpenMP makes a call that Wine lacks
            "WINEPATH": ";".join(map(windows_path, paths)),
            "PYTHONPYCACHEPREFIX": windows_path(folder / "bytecode"),
        }

    def set_up(self):
        packages, torch = requirements()
        stamp, wanted = self.folder / "installed.txt", [f"python {VERSION}", *packages, torch]
        if not shutil.which("wine"):
            install_wine()
        if stamp.exists() and stamp.read_text().splitlines() == wanted:
            return
        if not shutil.which("micromamba"):
            sys.exit("error: micromamba is missing. It installs the Windows Python")
        shutil.rmtree(self.home, ignore_errors=True)
        run(
            *("micromamba", "create", "--yes", "--quiet", "--prefix", self.home),
            *("--platform", "win-64", "--override-channels", "--channel", "conda-forge"),
            f"python={VERSION}",
        )
        shutil.rmtree(self.home / "lib", ignore_errors=True)  # to Windows, a second `Lib`
        (self.home / "DLLs/_wmi.pyd").unlink()  # it hangs under Wine, and Python can do without
        for arguments in (packages, ["--no-deps", torch]):
            run(
                *(sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"),
                *("--target", self.home / "Lib/site-packages", "--only-binary=:all:"),
                *("--platform", "win_amd64", "--python-version", VERSION, *arguments),
            )
        # Wine 8 ends a process that calls this, and `shutil` can do without.
        hiding = "import _winapi; vars(_winapi).pop('CopyFile2', None)\n"
        (self.home / "Lib/site-packages/wine.pth").write_text(hiding)
        run("wine", "winecfg", "-v", "win10", env=self.environment)
        stamp.write_text("\n".join(wanted))

    def start(self, program, *arguments, **variables):
        """Gives its exit status. Its streams are pipes: Python does not start on some others."""
        command = ["wine", self.home / program, *arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        # Wine's services would inherit the pipes, and hold them open after the program's end.
        silent = dict.fromkeys(pipes, subprocess.DEVNULL)
        run("wine", "cmd", "/c", "exit", env=self.environment, **silent)
        with subprocess.Popen(
            command, cwd=ROOT, env=self.environment | variables, **pipes
        ) as child:
            child.stdin.close()
            while text := child.stdout.read1():
                os.write(sys.stdout.fileno(), text)
        return child.returncode

    def check(self, tests):
        with tempfile.TemporaryDirectory() as folder:
            # From a copy, since setuptools packs whatever an earlier build has left in `build`.
            source = Path(folder, "source")
            shutil.copytree(
                ROOT / "src", source / "src", ignore=shutil.ignore_patterns("*.egg-info")
            )
            for name in ("pyproject.toml", "README.md", "LICENSE"):
                shutil.copy(ROOT / name, source)
            run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, source)
            wheel = windows_path(next(Path(folder).glob("*.whl")))
            pip = "python.exe", "-m", "pip", "--isolated", "--quiet"
            self.start(*pip, "uninstall", "--yes", "rooftile")
            failure = self.start(*pip, "install", "--no-index", "--no-compile", wheel)
        return (
            failure
            or self.start("Scripts/rooftile.exe", "demo", "--size=64")
            or self.start("python.exe", "-m", "pytest", "-q", "-rfEs", *tests)
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--folder", type=Path, default=ROOT / ".tools/wine")
    parser.add_argument("action", choices=("check", "python"))
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    wine = Wine(options.folder.resolve())
    wine.set_up()
    if options.action == "check":
        return wine.check(options.arguments or SUITES)
    return wine.start("python.exe", *options.arguments, PYTHONPATH=windows_path(ROOT / "src"))


if __name__ == "__main__":
    sys.exit(main())
