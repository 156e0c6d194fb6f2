import pytest

from tests.backends.fault_cases import *  # noqa: F403


@pytest.fixture
def device(gpu):
    return gpu
