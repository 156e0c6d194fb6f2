"""Arguments, geometry, and when a kernel is traced again."""

import dataclasses
import functools
import threading
import types
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pytest

import rooftile as rt
from rooftile.runtime.observe import counters
from tests.language.running import imported

pytestmark = pytest.mark.usefixtures("simulated")


@pytest.fixture
def simulated():
    with rt.settings(device="sim"):
        yield


def result(kernel, *args):
    out = np.zeros(())
    kernel.over(1)(*args, out)
    return out.item()


@rt.kernel
def evaluates(function, constant: rt.Const, out):
    out[()] = function(constant)


@dataclass(frozen=True)
class Frozen:
    value: object


@rt.struct
class Struct:
    value: rt.Const


class ByValue:
    def __init__(self, value):
        self.value = value

    def __eq__(self, other):
        return self.value == other.value

    def __hash__(self):
        return hash(self.value)


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda v: v, lambda c: c),
        (lambda v: ((v,),), lambda c: c[0][0]),
        (lambda v: {"k": [v]}, lambda c: c["k"][0]),
        *((cls, lambda c: c.value) for cls in (Frozen, Struct, ByValue)),
    ],
)
def test_constants_that_compare_equal_get_their_own_code(wrap, unwrap):
    values = [1, 1.0, True, np.float32(1), 0.0, -0.0]
    names = [repr(value) for value in values]

    def which(constant):
        return names.index(repr(unwrap(constant)))

    assert [result(evaluates, which, wrap(value)) for value in values] == list(range(6))
    traced = counters["traced"]
    assert result(evaluates, which, wrap(1.0)) == 1
    assert counters["traced"] == traced


@dataclass(frozen=True)
class Derived:
    seed: dataclasses.InitVar[int]
    value = 0

    def __post_init__(self, seed):
        object.__setattr__(self, "value", 2 * seed)


def test_what_a_frozen_dataclass_holds_beside_its_fields_is_part_of_it():
    def value(constant):
        return constant.value

    assert [result(evaluates, value, Derived(seed)) for seed in (1, 7)] == [2, 14]
    chooses = rt.function(lambda _: (Derived(1) if rt.position() else Derived(2)).value)
    with pytest.raises(rt.CompileError, match="inside each branch"):
        result(evaluates, chooses, None)
    with pytest.raises(rt.LaunchError, match=r"by holds value.*Declare"):
        scales.over(1)(np.ones(1), rt.struct(type("Marked", (Derived,), {}))(1))


def test_a_constant_that_changes_in_place_is_seen():
    def inner(constant):
        return constant[0].value

    for box in (types.new_class("Plain")(), ByValue(0)):
        for box.value in (1, 2):
            assert result(evaluates, inner, [box]) == box.value
    assert result(evaluates, inner, [ByValue(1)]) == 1


def test_a_change_to_anything_that_a_kernel_read_is_seen():
    class Settings:
        shared = 0

        def get(self):
            return self.own + self.shared

    def plain(default=[0]):  # noqa: B006
        return default[0] + getattr(plain, "extra")  # noqa: B009

    def doubled(function):
        return functools.wraps(function)(lambda: function() * factor)

    wrapped = doubled(rt.function(lambda: 1))
    settings, items, cell, factor = Settings(), {"a": [0]}, 0, 0
    settings.own = plain.extra = 0

    @rt.kernel
    def reads(out):
        out[()] = settings.get() + sum(items["a"]) + cell + plain() + wrapped()

    def rebind():
        nonlocal cell
        cell = 1

    def rescale():
        nonlocal factor
        factor = 1

    changes = [
        lambda: setattr(settings, "own", 1),
        lambda: setattr(Settings, "shared", 1),
        lambda: items["a"].append(1),
        lambda: items.update(a=[2]),
        lambda: plain.__defaults__[0].insert(0, 1),
        lambda: setattr(plain, "extra", 1),
        rebind,
        rescale,
    ]
    for expected, change in enumerate([lambda: None, *changes]):
        change()
        assert result(reads) == expected
        traced = counters["traced"]
        assert result(reads) == expected
        assert counters["traced"] == traced


def test_a_change_behind_a_view_of_a_dict_is_seen():
    table = {"a": 0}
    proxy, values = types.MappingProxyType(table), table.values()
    for read in (lambda _: proxy.get("a"), lambda _: sum(values)):
        for table["a"] in (1, 2):
            assert result(evaluates, read, None) == table["a"]


def test_sizes_and_numbers_do_not_specialise():
    @rt.kernel
    def fills(out, value=1.0, *, add=0):
        out[rt.position()] = value + add

    fills.over(1)(np.zeros(1))
    traced = counters["traced"]
    for n in range(2, 9):
        fills.over(n)(add=n, out=(out := np.zeros(n)), value=0.5)
        assert out.tolist() == [n + 0.5] * n
    assert counters["traced"] == traced


def test_any_object_with_a_cube_count_and_a_cube_dim_is_a_plan():
    class Plan:
        def __init__(self, cubes, planes):
            self.cubes, self.planes = cubes, planes

        def cube_count(self):
            return self.cubes

        def cube_dim(self, plane_dim):
            return plane_dim, self.planes

    @rt.kernel
    def counts(plan, out):
        rt.atomic_add(out, (), plan.cubes)

    plan = Plan(2, 1)
    for plan.cubes, plan.planes in ((2, 1), (3, 1), (3, 2)):
        counts[plan](out := np.zeros((), np.int32))
        assert out == plan.cubes**2 * plan.planes * 32


@rt.kernel
def scales(x: rt.Tensor, by, n: rt.i8 = 0, *, step: rt.f32 = 0):
    x[0] *= by


@pytest.mark.parametrize(
    ("launch", "text"),
    [
        (lambda x: scales(x, 1), "needs a launch geometry"),
        (lambda x: scales.over(1)(x), "by is missing"),
        (lambda x: scales.over(1)(x, 1, 2, 3), "1 too many"),
        (lambda x: scales.over(1)(x, 1, other=2), "no argument other"),
        (lambda x: scales.over(1)(x, 2**64), "by .* 64 bits"),
        (lambda x: scales.over(1)(x, 10**5000), "by .* 64 bits"),
        (lambda x: scales.over(1)(x, Fraction(1, 2)), "by"),
        (lambda x: scales.over(1)(x, 1, 300), "i8 cannot hold"),
        (lambda x: scales.over(1)(x, 1, step=10**400), "f32 cannot hold"),
        (lambda x: scales.over(1)(2.0, 1), "'x'"),
        (lambda x: scales.over(-1)(x, 1), "at least 0"),
        (lambda x: scales.over(1.5)(x, 1), "must be an int"),
        (lambda x: scales.over((2**40, 2**40))(x, 1), "past the"),
        (lambda x: scales[2**40, 1](x, 1), "past the"),
        (lambda x: scales[1, 0](x, 1), "at least 1"),
        (lambda x: scales[1, (1, 1, 1, 1)](x, 1), "up to 3"),
        (lambda x: scales[4](x, 1), "cube_count, cube_dim"),
        (lambda x: evaluates.over(1)(abs, x, x), "cannot be an array"),
    ],
)
def test_a_bad_launch_is_refused_with_nothing_written(launch, text):
    x = np.ones(1)
    with pytest.raises(rt.LaunchError, match=text):
        launch(x)
    assert x == 1


def test_too_much_memory_or_too_many_units_is_a_config_to_skip():
    @rt.kernel
    def hoards(size: rt.Const):
        first, second = rt.shared(size, rt.u8), rt.shared(size, rt.u8)
        first[0] = second[0] = 1

    for size in (40_000, 10**30):
        with pytest.raises(rt.CompileError, match=r"(?s)shared memory.*test_launch\.py") as caught:
            hoards[1, 1](size)
        assert isinstance(caught.value, rt.InvalidConfig)
    with pytest.raises(rt.InvalidConfig, match="cube dim"):
        hoards[1, 4096](1)


def test_a_device_with_only_32_bit_types_narrows_or_refuses(monkeypatch):
    target = rt.device("sim")._target
    dtypes = frozenset({rt.bool_, rt.i32, rt.u32, rt.f32})
    monkeypatch.setattr(target, "properties", dataclasses.replace(target.properties, dtypes=dtypes))

    @rt.kernel
    def mixes(x, dtype):
        x[0] = dtype(x[0] * 0.5 + rt.sqrt(x[0]) + rt.f32(1) * x[0])

    mixes.over(1)(x := np.int32([4]), rt.i32)
    assert x == 8
    with pytest.raises(rt.CompileError, match=r"(?s)has no f16.*x\[0\] = dtype"):
        mixes.over(1)(x, rt.f16)
    with pytest.raises(rt.LaunchError, match="argument x is f64"):
        mixes.over(1).compile(np.ones(1), rt.f32)


def test_compile_needs_no_such_device():
    compiled = scales.over(1).compile(np.ones(1, np.float32), 2, target="cpu:neon")
    assert "mul" in compiled.ir
    assert "fmul" in compiled.source
    assert "fmul" in compiled.assembly


def test_threads_trace_and_launch_at_once():
    @rt.kernel
    def sums(n: rt.Const, out):
        for i in range(n):
            out[0] += i

    outs = rt.zeros((6, 1), rt.i32, "sim")
    threads = [threading.Thread(target=sums.over(1), args=(n, outs[n])) for n in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert outs.numpy().ravel().tolist() == [0, 0, 1, 3, 6, 10]


HEAD = "import rooftile as rt\n@rt.kernel\ndef kernel(n, out):\n"


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_a_long_elif_chain_works(tmp_path, device):
    arms = "".join(f"        elif i == {k}:\n            v += {k * k}\n" for k in range(2, 600))
    body = "    v = 0\n    for i in range(n):\n        if i == 1:\n            continue\n"
    rest = "        else:\n            v += 0.5\n        out[()] = v\n"
    kernel = imported(tmp_path / "chain.py", HEAD + body + arms + rest).kernel
    with rt.settings(device=device):
        assert result(kernel, 5) == 4 + 9 + 16 + 0.5


def test_a_file_edited_after_it_was_imported_is_not_mistaken_for_the_source(tmp_path):
    text = "import rooftile as rt\ndef make():\n    return rt.kernel(lambda out: print(1))\n"
    module = imported(tmp_path / "edited.py", text)
    (tmp_path / "edited.py").write_text(text.replace("print(1)", "print(2 )"))
    with pytest.raises(rt.CompileError, match="changed since"):
        result(module.make())


def test_a_new_file_may_hold_functions_of_every_signature(tmp_path):
    helpers = "def none(): pass\nimport rooftile\n@rooftile.function\ndef add(*v): return sum(v)\n"
    module = imported(tmp_path / "new.py", helpers + HEAD + "    out[()] = add(n, 2)\n")
    assert result(module.kernel, 4) == 6


def test_an_index_from_the_end_is_reported_as_it_was_written():
    with pytest.raises(IndexError, match=r"index -5 is out of range .* shape \(3,\)"):
        rt.kernel(lambda x: print(x[-5])).over(1)(np.zeros(3))


def test_postponed_annotations_stay_unevaluated(tmp_path):
    body = "    def twice(v: Unknown):\n        return 2 * v\n    out[()] = twice(n)\n"
    module = imported(tmp_path / "later.py", "from __future__ import annotations\n" + HEAD + body)
    assert result(module.kernel, 4) == 8
