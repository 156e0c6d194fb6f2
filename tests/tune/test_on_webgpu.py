import pytest

from tests.tune.gpu_cases import *  # noqa: F403
from tests.vulkan import why_no_webgpu

pytestmark = pytest.mark.skipif(why_no_webgpu() is not None, reason="needs WebGPU")


@pytest.fixture
def device():
    return "wgpu:0"
