import pytest

import rooftile as rt
from tests.vulkan import why_no_webgpu


@pytest.fixture(autouse=True)
def gpu():
    """The device on which every test here makes its arrays."""
    if reason := why_no_webgpu():
        pytest.skip(reason)
    with rt.settings(device="wgpu:0"):
        yield rt.device("wgpu:0")
        rt.synchronize()  # no test may leave a fault to the next
