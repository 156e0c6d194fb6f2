"""The devices that the conformance suite and the differential test run on."""

from rooftile.backends import cuda
from tests.vulkan import why_no_webgpu

DEVICES = ["cpu", "sim"]
if why_no_webgpu() is None:  # or else tests/backends/wgpu says why it is skipped
    DEVICES.append("wgpu:0")
DEVICES += cuda.find_devices()[:1]  # last, since tests that can afford one GPU take the last
