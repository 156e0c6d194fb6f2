"""A pytest plugin. A test that needs a package which is not installed is skipped, and says so.

Some packages do not exist for every system, or every Python. With REQUIRE_EXTRAS=true, as in
.ci/run, each such skip is a failure.
"""

import os
import re
from importlib import import_module
from importlib.util import find_spec

import pytest

OPTIONAL = {
    *("cuda", "matplotlib", "numba", "ray", "threadpoolctl", "torch", "wgpu"),  # users' extras
    *("huggingface_hub", "jinja2", "PIL", "safetensors", "tokenizers"),  # the examples'
    *("build", "cloudpickle", "expecttest", "IPython", "joblib", "mpmath", "nvidia", "psutil"),
    *("scipy", "transformers"),
}
# Python's words or Rooftile's: in a skip, an error, or the output of a process that a test started.
_MISSING = re.compile(r"(?:No module named \\?'|needs (?=\w+: pip install))(\w+)(?:\\?'|:)")


def required():
    return os.environ.get("REQUIRE_EXTRAS") == "true"


class _Absent:
    def __init__(self, package):
        self._package = package

    def __getattr__(self, name):
        if name.startswith("_"):  # as pytest asks of each global
            raise AttributeError(name)
        pytest.skip(f"No module named '{self._package}'")


def optional(package):
    """The package, or else what skips the tests that use it, and leaves a file's others to run."""
    return import_module(package) if find_spec(package) else _Absent(package)


def _absent(text):
    return sorted(name for name in OPTIONAL & set(_MISSING.findall(text)) if not find_spec(name))


def _judge(report, path):
    if report.skipped and required() and _absent(str(report.longrepr)):
        report.outcome, report.longrepr = "failed", f"REQUIRE_EXTRAS is set: {report.longrepr[2]}"
    elif report.failed and not required():
        errors = re.findall(r"^E .*", str(report.longrepr), re.MULTILINE)
        if names := _absent("\n".join(errors)):
            reason = f"Skipped: {' and '.join(names)} is not installed"
            report.outcome, report.longrepr = "skipped", (str(path), 0, reason)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _judge((yield), collector.path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _judge((yield), item.path)
