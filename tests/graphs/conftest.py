import pytest

import rooftile as rt


@pytest.fixture(autouse=True)
def untuned():
    with rt.settings(tune_effort="off"):
        yield
