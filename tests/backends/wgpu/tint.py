"""Has Chrome's WGSL compiler check kernels, since wgpu does not enforce the rules of uniformity.

    python -m tests.backends.wgpu.tint FOLDER tests/backends/wgpu tests/conformance -k wgpu

FOLDER has the npm package `webgpu`: `make wgsl-check` sets that up. This runs pytest with the other
arguments, on the adapter opened with no 64-bit types, which Tint lacks, and then checks each shader
that was compiled.
"""

import json
import re
import subprocess
import sys
from functools import partial

import pytest

import rooftile as rt
from rooftile.backends.wgpu import adapters
from rooftile.backends.wgpu.executable import ShaderLauncher

# The standard wants these lines before plane operations, and wgpu refuses them.
PLANES = "enable subgroups;\ndiagnostic(off, subgroup_uniformity);\n"
CHECKER = """
import { readFileSync } from "node:fs";
import { create } from "webgpu";
const gpu = create(["backend=null"]);
const adapter = await gpu.requestAdapter();
const device = await adapter.requestDevice({ requiredFeatures: ["subgroups"] });
const sources = JSON.parse(readFileSync(0, "utf8"));
let refused = 0;
for (const [code, name] of Object.entries(sources)) {
  device.pushErrorScope("validation");
  device.createShaderModule({ code });
  const error = await device.popErrorScope();
  if (error) { refused++; console.log(name, error.message); }
}
console.log(`Tint refused ${refused} of ${Object.keys(sources).length} shaders`);
process.exit(refused ? 1 : 0);
"""


class SkipWhatTheAdapterLacks:
    """The tests are written for an adapter with every feature, and this one has few."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        try:
            return (yield)
        except rt.Error as error:
            if re.search("this adapter (has no|can bind)|which this device lacks", str(error)):
                pytest.skip(str(error))
            raise


def main(folder, *arguments):
    sources, compile_shader = {}, ShaderLauncher._compile

    def keep_and_compile(self, shader):
        sources[PLANES * ("subgroup" in shader.source) + shader.source] = self._program.name
        return compile_shader(self, shader)

    ShaderLauncher._compile = keep_and_compile
    adapters.connect = partial(adapters.connect, features=("subgroup",))
    failed = pytest.main(["-q", "--tb=short", *arguments], [SkipWhatTheAdapterLacks()])
    command = ["node", "--input-type=module", "--eval", CHECKER]
    checked = subprocess.run(command, cwd=folder, input=json.dumps(sources), text=True)
    return checked.returncode or failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
