import pytest

from rooftile.tune.search import load


@pytest.fixture(autouse=True)
def steady_load(monkeypatch):
    """Other tests' load comes and goes, and a key would be tuned again when it went."""
    monkeypatch.setattr(load, "is_quiet", lambda: False)
