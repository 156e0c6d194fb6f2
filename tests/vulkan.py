"""Points this process, and those that it starts, at the driver from tools/vulkan-driver.sh."""

import ctypes
import os
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import rooftile as rt
from tests import extras

PREFIX = Path(__file__).parent.parent / ".tools" / "vulkan"


def use_installed_driver():
    """It must run before wgpu looks for adapters. A driver that the environment names is kept."""
    loader = PREFIX / "loader" / "libvulkan.so.1"
    usable = sys.platform == "linux" and loader.exists() and find_spec("wgpu")
    if usable and "VK_DRIVER_FILES" not in os.environ:
        os.environ["VK_DRIVER_FILES"] = str(next(PREFIX.glob("share/vulkan/icd.d/lvp_icd*.json")))
        paths = [str(loader.parent), os.environ.get("LD_LIBRARY_PATH")]
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, paths))
        ctypes.CDLL(str(loader))  # this process read its own library path when it started


@cache
def why_no_webgpu():
    """The reason to skip the WebGPU tests, or None. CI never skips them."""
    use_installed_driver()
    if extras.required():
        return None
    try:
        rt.device("wgpu:0")
    except rt.DeviceError as error:
        return f"{error}. tools/vulkan-driver.sh installs a driver for the tests"
    return None
