"""What a user installs, run away from the checkout, with this environment's dependencies."""

import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.systems import WINDOWS

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "src" / "rooftile"
HEAVY = "llvmlite rich typer sqlite3 torch wgpu cuda matplotlib ray numba threadpoolctl"


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, so that building leaves nothing in the checkout, and takes nothing stale from it."""
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(PACKAGE, folder / "src/rooftile", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=source)
    (built,) = (source / "dist").iterdir()
    return built


@pytest.fixture(scope="module")
def git_url(source):
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=Test"]):
        run("git", *author, *command, cwd=source)
    return f"git+{source.as_uri()}"


def test_the_wheel_is_pure_python_and_holds_every_module(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    modules = {path.relative_to(PACKAGE.parent).as_posix() for path in PACKAGE.rglob("*.py")}
    assert {name for name in names if ".dist-info/" not in name} == {*modules, "rooftile/py.typed"}
    assert any(name.endswith("/LICENSE") for name in names)


@pytest.mark.parametrize("origin", ["wheel", "git_url"])
def test_an_install_outside_the_checkout_runs_the_demo(origin, request, tmp_path):
    venv.create(tmp_path, symlinks=not WINDOWS)
    paths = sysconfig.get_paths("venv", {"base": tmp_path, "platbase": tmp_path})
    python, packages = Path(paths["scripts"], "python"), Path(paths["purelib"])
    # A folder named here is searched, but its own .pth files, which lead to the checkout, are not.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    options = ("--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed")
    requirement = request.getfixturevalue(origin)
    run(python, "-m", "pip", "install", "--no-compile", *options, requirement, cwd=tmp_path)
    found = run(python, "-c", "import rooftile; print(rooftile.__file__)", cwd=tmp_path)
    assert Path(found.strip()).is_relative_to(packages)
    shown = run(python.with_name("rooftile"), "demo", "--size=64", cwd=tmp_path)
    assert "The winning partitioning" in shown and "NumPy" in shown


def test_importing_loads_no_compiler_no_extra_and_no_back_end(tmp_path):
    loaded = run(sys.executable, "-c", "import rooftile, sys; print(*sys.modules)", cwd=tmp_path)
    assert not set(loaded.split()) & set(HEAVY.split())
    assert [name for name in loaded.split() if "rooftile." in name] == [
        "rooftile._lazy",
        "rooftile.errors",
    ]


def test_every_public_name_loads_on_first_use_and_still_no_compiler(tmp_path):
    script = (
        "from rooftile import *; import rooftile as rt, sys; rt.tune.Effort; print(*sys.modules)"
    )
    loaded = run(sys.executable, "-c", script, cwd=tmp_path)
    assert not set(loaded.split()) & set(HEAVY.split())
    assert "rooftile.backends." not in loaded
