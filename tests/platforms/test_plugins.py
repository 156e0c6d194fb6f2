"""What decides that a test is skipped, or need not run again."""

import os
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).parents[2]

NEEDY = {
    "conftest.py": "from tests import extras\nextras.OPTIONAL.add('absent_extra')",
    "test_whole.py": "import absent_extra",
    "test_parts.py": """
import pytest
def test_importing(): import absent_extra
def test_asking(): pytest.importorskip("absent_extra")
def test_a_peer(): pytest.importorskip("absent_peer")
def test_a_slip(): import absent_by_mistake
""",
}


def outcomes(folder, *arguments, **variables):
    """The counts on pytest's last line."""
    variables |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "pytest", "-q", "--continue-on-collection-errors", *arguments]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )
    found = re.findall(r"(\d+) (passed|failed|skipped|error)", done.stdout.splitlines()[-1])
    return {outcome: int(count) for count, outcome in found}


def test_an_absent_extra_skips_its_tests_unless_extras_are_required(tmp_path):
    for name, text in NEEDY.items():
        (tmp_path / name).write_text(text)
    lenient = outcomes(tmp_path, "-p", "tests.extras", REQUIRE_EXTRAS="")
    assert lenient == {"skipped": 4, "failed": 1}
    strict = outcomes(tmp_path, "-p", "tests.extras", REQUIRE_EXTRAS="true")
    assert strict == {"skipped": 1, "failed": 3, "error": 1}


def test_a_recorded_run_repeats_only_what_failed(tmp_path):
    (tmp_path / "test_some.py").write_text("def test_good(): pass\ndef test_bad(): assert 0")
    arguments = "-p", "tests.platforms.record", "--record=record.txt"
    assert outcomes(tmp_path, *arguments) == {"passed": 1, "failed": 1}
    assert outcomes(tmp_path, *arguments) == {"failed": 1}


def test_the_check_under_wine_takes_the_options_of_every_other_part(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "tools")
    check, commands = import_module("platform_check"), []
    monkeypatch.setattr(check, "FOLDER", tmp_path / "platforms")
    monkeypatch.setattr(check, "run", lambda *words: commands.append(words))
    check.PARTS["wine"](check.Options(resume=False, minutes=2, tests=["tests/language"]))
    (words,) = commands
    assert words[-2:] == ("--minutes=2", "tests/language")
    assert f"--record={tmp_path / 'platforms' / 'records' / 'wine.txt'}" in words
