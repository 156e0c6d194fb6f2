#!/bin/sh
# Runs the WebGPU tests on SwiftShader, and has Tint check every shader that they compile.
# Both are Chrome's. They go into .tools, from npm and from Debian's chromium-common.
# Usage: wgsl-check.sh PYTHON [pytest's arguments]
set -eu

python=$1
shift
[ $# -gt 0 ] || set -- tests/backends/wgpu tests/conformance tests/tile tests/ops -k wgpu
root="$(cd "$(dirname "$0")/.." && pwd)"
chrome="$root/.tools/chrome"
driver="$chrome/usr/lib/chromium/vk_swiftshader_icd.json"

mkdir -p "$chrome"
[ -d "$chrome/node_modules/webgpu" ] || npm install --silent --prefix "$chrome" webgpu@0.6.2
if [ ! -f "$driver" ]; then
    (cd "$chrome" && apt-get download chromium-common && dpkg -x chromium-common_*.deb .)
    rm "$chrome"/chromium-common_*.deb
fi

cd "$root"
VK_DRIVER_FILES="$driver" LD_LIBRARY_PATH="$chrome/usr/lib/chromium" \
    exec "$python" -m tests.backends.wgpu.tint "$chrome" "$@"
