#!/bin/sh
# Installs Mesa's software Vulkan driver, on which the WebGPU tests run, into .tools/vulkan.
# Debian 12's own is too old: it ends long loops in silence.
set -eu

version=26.2.3
prefix="$(cd "$(dirname "$0")/.." && pwd)/.tools/vulkan"

skip() {
    if [ "${REQUIRE_EXTRAS:-}" = true ]; then
        echo "error: no software Vulkan driver for the WebGPU tests: $1" >&2
        exit 1
    fi
    echo "Skipped the software Vulkan driver: $1. The WebGPU tests will need another adapter."
    exit 0
}

if ! ls "$prefix/conda-meta/mesa-lavapipe-$version-"*.json >/dev/null 2>&1; then
    [ "$(uname -s)" = Linux ] || skip "it runs on Linux only"
    command -v micromamba >/dev/null || skip "micromamba is not installed"
    micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
        "mesa-lavapipe=$version" libvulkan-loader || skip "micromamba could not install it"
fi

# The loader stands alone in a folder, so that the library path gains none of the driver's libraries.
mkdir -p "$prefix/loader"
ln -sf ../lib/libvulkan.so.1 "$prefix/loader/libvulkan.so.1"
echo "The software Vulkan driver is in $prefix."
