import pytest

from tests.backends.fault_cases import *  # noqa: F403


@pytest.fixture
def device():
    return "cuda:0"
