"""`.compile(...).report` says what became of each line."""

import re

import numpy as np
import pytest

import rooftile as rt

X, KEYS = np.ones(1000, np.float32), np.zeros(1000, np.int32)
TARGETS = ["cpu:avx2", "cpu:neon", "sim", "wgpu"]


def remarks(launcher, *args, target="cpu:avx2"):
    """For each line that ends in a comment, by that comment: its remarks, with their advice."""
    lines, _, advice = launcher.compile(*args, target=target).report.partition("What would help")
    helps = dict(re.findall(r"(\[\d+\]) ([^\[]*)", " ".join(advice.split())))
    found = re.findall(r"(?m)^ *\d+  .*# (\w+)\n((?: {9}.*\n)*)", lines)
    return {name: re.sub(r"\[\d+\]", lambda m: helps[m[0]], text) for name, text in found}


@rt.function
def fetch(table, key):
    return table[key]  # helper


@rt.kernel
def mixed(x, keys, table, wide, out):
    i = rt.position()
    v = x[i] * x[0]  # dense
    v += fetch(table, keys[i])  # keyed
    v += wide[i, 0]  # column
    out[i] = v  # result


@pytest.mark.parametrize("target", TARGETS)
def test_each_access_has_its_way_on_its_own_line(target):
    wide = np.ones((1000, 50), np.float32)
    found = remarks(mixed.over(1000), X, KEYS, X.copy(), wide, X.copy(), target=target)
    assert "load x: vector" in found["dense"] and "load x: scalar" in found["dense"]
    assert "load keys: vector" in found["keyed"] and "gather" not in found["keyed"]
    assert "load table: gather" in found["helper"]
    assert "check bounds of table: for each unit" in found["helper"]
    assert re.search("load wide: strided gather.*swap the launch's axes", found["column"])
    assert "store out: vector" in found["result"]


def test_a_kernel_with_nothing_to_gain_gets_no_advice_and_no_checks():
    @rt.kernel
    def scale(x, a):
        x[rt.position()] *= a * 0.5

    report = scale.over(1000).compile(X, 3.0, target="cpu:avx2").report
    assert report.startswith("scale: 16 units run side by side\n")
    assert re.findall(r"(?m)^ {9}(.*)", report) == ["load x: vector", "store x: vector"]
    assert "What would help" not in report


def test_64_bit_floats_are_traced_to_the_line_where_they_start():
    def ramp(x, out):
        i = rt.position()
        t = i / len(x)  # start
        u = t * t  # later
        out[0] += x[i] * 0.5 + rt.f32(u)  # narrow

    found = remarks(rt.kernel(ramp).over(1000), X, X.copy())
    assert "64-bit floats" in found["start"] and "rt.f32" in found["start"]
    assert "64-bit floats" in found["later"] and "rt.f32" not in found["later"]
    assert "64-bit floats" not in found["narrow"]
    narrowed = rt.kernel(ramp, narrow_weak=True).over(1000).compile(X, X.copy())
    assert "64-bit" not in narrowed.report.replace(__file__, "")
    wide = remarks(rt.kernel(ramp).over(1000), np.ones(1000), np.ones(1000))["narrow"]
    assert "64-bit floats" in wide and "narrow_weak" not in wide


@rt.kernel
def tally(x, keys, total, bins, tickets, places, count, kept):
    i = rt.position()
    total[0] += x[i]  # total
    bins[keys[i]] += 1  # bins
    places[i] = rt.atomic_add(tickets, keys[i], 1)  # tickets
    if x[i] > 0:
        kept[rt.atomic_add(count, 0, 1)] = i  # counter


def test_each_atomic_says_what_is_left_of_it():
    args = X, KEYS, X.copy(), *(KEYS.copy() for _ in range(5))
    found = remarks(tally.over(1000), *args)
    assert "atomic total: add, reduced in registers" in found["total"]
    assert "atomic bins: add, one for each unit, into private copies" in found["bins"]
    assert re.search("atomic tickets: .* locked .* result is unused", found["tickets"])
    assert "atomic count: add, one for a queue of units" in found["counter"]
    assert "store kept: vector" in found["counter"]
    on_gpu = remarks(tally.over(1000), *args, target="sim")
    assert "one for each cube" in on_gpu["total"] and "take turns" in on_gpu["bins"]


def test_the_advice_on_bounds_works():
    @rt.kernel
    def guarded(keys, table, out):
        k = keys[i := rt.position()]
        if 0 <= k < len(table):
            out[i] = table[k]  # keyed

    found = remarks(guarded.over(1000), KEYS, X, X.copy())["keyed"]
    assert "load table" in found and "bounds of table" not in found


def test_checks_that_are_not_of_bounds_are_named():
    @rt.kernel
    def risky(keys, out):
        i = rt.position()
        assert keys[i] < 5  # asserted
        out[i] = 100 // int(keys[i])  # divided

    found = remarks(risky.over(1000), KEYS, KEYS.copy())
    assert "check assert" in found["asserted"] and "divided by zero" in found["divided"]


@pytest.mark.parametrize("target", TARGETS)
def test_a_launch_of_cubes_has_a_report_too(target):
    @rt.kernel
    def swap(x):
        i, stage = rt.cube_pos() * 64 + rt.unit_pos(), rt.shared(64, rt.f32)
        stage[rt.unit_pos()] = x[i]  # staged
        rt.sync_cube()
        x[i] = stage[0]

    found = remarks(swap[4, 64], X, target=target)["staged"]
    assert "load x: vector" in found and re.search("store .*: vector", found)


def test_each_kind_of_overflow_has_its_own_advice():
    @rt.kernel
    def convert(x, keys, big, small):
        i = rt.position()
        whole = int(x[i])  # rounded
        small[i] = int(keys[i])  # narrowed
        big[i] = whole * int(big[i]) // 3  # product

    found = remarks(convert.over(1000), X, KEYS, KEYS.astype("i8"), KEYS.astype("u1"))
    assert re.search("check that a float fits an int.*clamps", found["rounded"])
    assert re.search("check that an int fits its new type.*wraps it", found["narrowed"])
    assert re.search("check overflow.*pass 64 bits", found["product"])
    assert "64 bits" not in found["rounded"] + found["narrowed"]
