import pytest

import rooftile as rt


@pytest.fixture(autouse=True)
def on_the_simulator():
    with rt.settings(device="sim"):
        yield
