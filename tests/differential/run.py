"""Compares random kernels with CPython: `python -m tests.differential.run FIRST COUNT`."""

import argparse
import hashlib
import os
import runpy
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import rooftile as rt
from tests.devices import DEVICES
from tests.differential import oracle
from tests.differential.generator import KEEP, generate


def has_64_bits(device):
    return {rt.i64, rt.f64} <= rt.device(device).properties.dtypes


def launch(case, device, folder):
    """The case's arrays, after its kernel has run on the device."""
    path = Path(folder) / f"kernel_{hashlib.sha256(case.source.encode()).hexdigest()[:16]}.py"
    path.write_text(f"import rooftile as rt\n\n\n{case.source}")
    kernel = runpy.run_path(str(path))["kernel"]
    arguments = case.arguments()
    arrays = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
    arrays = {name: rt.asarray(value, device=device) for name, value in arrays.items()}
    launcher = kernel.over(case.over) if case.over else kernel[case.cubes, case.cube_dim]
    launcher(*{**arguments, **arrays}.values())
    return {name: array.numpy() for name, array in arrays.items()}


def failure(case, device, folder):
    """None, or what went wrong and the details. Results must have the oracle's very bits."""
    expected = oracle.run(case)
    try:
        results = launch(case, device, folder)
    except Exception as error:
        summary, _, rest = str(error).partition("\n")
        return f"{type(error).__name__}: {summary}", rest
    for name, got in results.items():
        want, raw = expected[name], f"u{got.itemsize}"
        wrong = (got.view(raw) != want.view(raw)) & ~(np.isnan(got) & np.isnan(want))
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            inputs = {f"x_{type}": expected[f"x_{type}"][at[0]].item() for type in case.tensors}
            details = f"{name}{list(at)} is {got[at]}, but {want[at]} in CPython"
            return "a wrong result", f"{details}, with {inputs} and p = {expected['p']}"
    return None


def _simpler(lines, at):
    """The source without the statement at this line, and with its body in its place."""
    depth = len(lines[at]) - len(lines[at].lstrip())
    end = at + 1
    while end < len(lines) and lines[end].startswith(" " * (depth + 1)):
        end += 1
    if lines[at].startswith("def f"):
        yield lines[: at - 1] + lines[end + 2 :]
    elif depth and not lines[at].endswith(KEEP):
        yield lines[:at] + lines[end:]
        if end > at + 1:
            yield lines[:at] + [line[4:] for line in lines[at + 1 : end]] + lines[end:]
        elif lines[at].strip() != "pass":
            yield [*lines[:at], " " * depth + "pass", *lines[end:]]


def shrink(case, device, folder):
    return shrunk(case, lambda each: failure(each, device, folder))


def shrunk(case, failure):
    """Drop statements, last first, while the case fails in the same way."""
    summary, _ = failure(case)
    lines = case.source.split("\n")
    for _ in range(2):
        for at in reversed(range(len(lines))):
            for fewer in _simpler(lines, at) if at < len(lines) else ():
                smaller = replace(case, source="\n".join(fewer))
                try:
                    found = failure(smaller)
                except (SyntaxError, NameError, TypeError):  # no longer valid Python
                    continue
                if found and found[0] == summary:
                    case, lines = smaller, fewer
                    break
    return case


def report(case, device, found):
    geometry = f".over({case.over})" if case.over else f"[{case.cubes}, {case.cube_dim}]"
    heading = f"seed {case.seed} on {device}, as kernel{geometry}"
    return "\n".join([heading, *found, "", case.source.replace(KEEP, "")])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int, help="how many seeds")
    parser.add_argument("--device", action="append", help="may be repeated; default: all")
    parser.add_argument("--narrow", action="store_true", help="use no 64-bit types")
    parser.add_argument("--no-shrink", action="store_true", help="print failing kernels whole")
    options = parser.parse_args()
    failed = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ROOFTILE_CACHE_DIR"] = folder  # these kernels never run again
        for seed in range(options.first, options.first + options.count):
            for device in options.device or DEVICES:
                case = generate(seed, wide=has_64_bits(device) and not options.narrow)
                if failure(case, device, folder):
                    case = case if options.no_shrink else shrink(case, device, folder)
                    print(report(case, device, failure(case, device, folder)), flush=True)
                    failed.append(f"{seed} on {device}")
    print(f"{options.count} seeds, {len(failed)} failures", *failed, sep="\n  ")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
