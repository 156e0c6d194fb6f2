"""Attention on matrix instructions, in both directions: simulated, and built to cubins."""

from pathlib import Path

import numpy as np
import pytest

import rooftile as rt
from rooftile import ops
from rooftile.backends.cuda import toolkit
from rooftile.ops._attention import attention_gradients, attention_with_totals, plans, tuned
from rooftile.ops._attention.plans import AttentionProblem, Blocks, StagedBlocks
from rooftile.ops._attention.scores import Band
from rooftile.runtime import registry
from rooftile.runtime.observe import observe
from tests.ops import test_attention_gradient as gradients
from tests.ops.sass import built, count, loop_around, ordering_in_loops, some_of, sources
from tests.ops.streaming import BF16, noise, untuned  # noqa: F401
from tests.ops.test_attention import assert_right, coins, operands, run
from tests.tile.primitives.cases import H100, having

everywhere = pytest.mark.parametrize("device", having("wgmma.f16"))


def first_plan(family, architecture, d, by_loaders=True):
    properties = registry.target(f"cuda:{architecture}").properties
    found = family(AttentionProblem(64, 4096, 4096, d, d, rt.f16, properties))
    return next(plan for plan in found if by_loaders or not plan.loads.is_specialized)


def instructions(call):
    """The kinds of op in what it launches."""
    kinds = set()

    def note(launch, run):
        kinds.update(op.kind for op in launch.program.body.walk())
        run()

    with observe(note):
        call()
    return kinds


def band_of(queries, keys, window):
    return Band(keys - queries, window) if window else False


CASES = [  # whose first plan it is, whether its loaders stay, the window, and its instructions
    ("sm_90a", True, 150, {"group_mma", "bulk_copy"}),
    ("sm_90a", False, None, {"group_mma", "async_copy"}),
    ("sm_80", True, 150, {"mma", "async_copy"}),
]


@everywhere
@pytest.mark.parametrize(("architecture", "by_loaders", "window", "kinds"), CASES)
def test_a_ring_that_goes_round_gives_the_result(device, architecture, by_loaders, window, kinds):
    plan = first_plan(plans.candidates, architecture, 64, by_loaders)
    queries, keys = 131, plan.depth * plan.keys + 13
    given = operands(queries, keys, 56, 40, BF16, heads=1)
    q, k, v = (rt.asarray(x, device) for x in given)
    out, band = rt.empty((1, queries, 40), rt.bf16, device), band_of(queries, keys, window and 400)
    assert kinds <= instructions(lambda: tuned.attention(q, k, v, None, out, 0.1, band, plan=plan))
    assert_right(out.numpy(), *given, scale=0.1, window=window and 400)


@everywhere
@pytest.mark.parametrize(("architecture", "by_loaders", "window", "kinds"), CASES)
def test_two_launches_give_the_gradients(device, architecture, by_loaders, window, kinds):
    plan = first_plan(plans.gradient_candidates, architecture, 128, by_loaders)
    queries, keys, d, e = 141, 205, 72, 40
    given = *operands(queries, keys, d, e, np.float16, heads=1), noise((1, queries, e), "f2", 3)
    want = gradients.formula(*given, window=window)
    if window:  # which hides these
        given[1][:, 0], given[2][:, 0] = np.nan, np.inf
        window, want = 50, gradients.formula(*map(np.nan_to_num, given), window=50)
    q, k, v, grad = (rt.asarray(x, device) for x in given)
    kept = attention_with_totals(q, k, v, None, False, window, None)
    got = [rt.empty(x.shape, rt.f32, device) for x in (q, k, v)]
    rest = *kept, grad, *got, None, d**-0.5, band_of(queries, keys, window)
    assert kinds <= instructions(lambda: tuned.gradients(q, k, v, None, *rest, plan=plan))
    gradients.assert_right(got, want, np.float16)


@everywhere
def test_hidden_nans_in_a_stage_reach_nothing(device):
    q, k, v = operands(70, 77, 64, 64, np.float16, heads=1)
    mask = np.where(coins(70, 77), noise((70, 77)), np.float32(-np.inf))
    mask[1] = mask[:, [40, 76]] = -np.inf
    given = q, k, v, noise((1, 70, 64), "f2", 3), mask, "end", 50
    clean, want = [x.copy() for x in (q, k, v)], gradients.formula(*given)
    q[:, 1] = k[:, 40] = v[:, 40] = np.nan
    k[:, 76], v[:, 76] = np.inf, -np.inf
    assert_right(run(device, q, k, v, mask), *clean, mask)
    gradients.assert_right(gradients.run(device, *given, of_scores=True), want, np.float16)


@everywhere
@pytest.mark.parametrize("layout", ["shared", "turned", "odd"])
def test_a_plan_with_loaders_suits_arrays_that_they_cannot_copy(device, layout):
    q, k, v = operands(20, 72, 64, 64, np.float16)
    on = rt.asarray(np.ascontiguousarray(k.swapaxes(1, 2)), device).transpose(0, 2, 1)
    if layout == "shared":
        k = np.broadcast_to(k[0], k.shape)
        on = rt.asarray(k, device) if device == H100 else rt.asarray(k.copy(), device)
    elif layout == "odd":
        on = rt.asarray(np.pad(k, [(0, 0), (0, 0), (1, 0)]), device)[..., 1:]
    plan, out = first_plan(plans.candidates, "sm_90a", 64), rt.empty(q.shape, rt.f16, device)
    assert isinstance(plan, StagedBlocks) and plan.loads.is_specialized
    given = rt.asarray(q, device), on, rt.asarray(v, device)
    tuned.attention(*given, None, out, 0.125, False, plan=plan)
    assert_right(out.numpy(), q, k, v)


@pytest.mark.parametrize("in_one_launch", [False, True])
def test_the_zeros_past_an_edge_do_not_outweigh_scores_far_below_zero(in_one_launch):
    q, k, v = operands(9, 21, 16, 16, np.float16, heads=1)
    q[..., 0], k[..., 0] = 32, -32
    given = q, k, v, noise((1, 9, 16), "f4", 3)
    q, k, v, grad = (rt.asarray(x, H100) for x in given)
    kept = attention_with_totals(q, k, v, None, False, None, None)
    assert_right(kept[0].numpy(), *given[:3])
    got = [rt.empty(x.shape, rt.f32, H100) for x in (q, k, v)]
    plan = Blocks(16, 32, 2) if in_one_launch else StagedBlocks(32, 64, 4)
    tuned.gradients(q, k, v, None, *kept, grad, *got, None, 0.25, False, plan=plan)
    want = gradients.formula(*given)
    got[0], want = got[0][..., 1:], (want[0][..., 1:], *want[1:])  # the first sums cancel
    gradients.assert_right(got, want, np.float16)


def test_scores_that_overflow_are_done_again_by_the_main_planes():
    q, k, v = operands(9, 20, 64, 64, BF16, heads=1)
    q[0, 3], k = q[0, 3] * 1e30, k * np.array(1e10, BF16)
    assert_right(run(H100, q, k, v), q, k, v)


@pytest.mark.parametrize(
    ("architecture", "instruction", "copy"),
    some_of([("sm_90a", "HGMMA", "UTMALDG"), ("sm_80", "HMMA", "LDGSTS")]),
)
@pytest.mark.long
def test_the_first_configs_build_with_no_spills(architecture, instruction, copy):
    pytest.importorskip("cuda.bindings.nvrtc")
    x, totals = np.empty((16, 4096, 128), BF16), np.empty((16, 2, 4096), np.float32)
    [forward] = built(ops.attention, architecture, x, x, x, causal=True)
    given = x, x, x, None, True, None, None, x, totals, x, False
    for sass in (forward, *built(attention_gradients, architecture, *given)):
        assert count(loop_around(sass, instruction), instruction) >= 16 and copy in sass
    # The weights never leave their registers, and each costs one exponential.
    loop = loop_around(forward, instruction)
    assert not count(loop, "STS") + count(loop, "LDG.") and count(loop, "MUFU") in (34, 66)
    assert count(loop, "BAR") == (architecture == "sm_80")


def test_fences_barriers_and_waits_come_in_tritons_order():
    """As tools/print_triton_order.py prints it. There, keys and values have a stage each."""
    pytest.importorskip("cuda.bindings.nvrtc")
    lines = Path(__file__).with_name("triton_order.txt").read_text().splitlines()
    roles = [line.removeprefix("roles: ") for line in lines if line.startswith("roles: await")]
    # One unit issues our copies, and each plane arrives by itself, so no planes need to meet.
    loading = roles[0].replace(" barrier", "").removesuffix(" await expect bulk")
    main = roles[1].replace(" barrier arrive await", "").replace("barrier", "converge")
    x = np.empty((16, 4096, 128), BF16)
    [source] = sources(ops.attention, "sm_90a", x, x, x)
    ptx = toolkit.build(source, registry.target("cuda:sm_90a").architecture, "PTX")[0].decode()
    assert sorted(" ".join(loop) for loop in ordering_in_loops(ptx)) == [loading, main]
