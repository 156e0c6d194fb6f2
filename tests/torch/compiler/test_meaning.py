"""A compiled function gives what eager torch gives, and leaves the same things behind."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F

import rooftile.torch as rtt
from tests.torch.compiler.comparing import assert_same, check, compiled, left_to_torch, run
from tests.torch.compiler.programs import check_program

SPECIAL = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1.5, -2.5, 1e30, -1e-40])


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def test_types_promote_as_in_torch():
    def f(ints, halves, one):
        small = ints.to(torch.uint8)
        return ints / 2, ints * halves, halves * one + 0.1, small + ints.char(), halves == 0.1

    halves = torch.tensor([0.1, 2, 300, -4]).half()
    check(f, torch.tensor([-3, 200, 7, 1]), halves, torch.tensor(3.0).double(), rtol=0, atol=0)


def test_ints_divide_as_in_torch():
    def f(a, b):
        return a // b, a % b, a.fmod(b), torch.div(a, b, rounding_mode="trunc")

    ours = check(f, torch.tensor([-7, 7, -7, 6, 2**62 + 1]), torch.tensor([2, -2, -2, 3, 3]))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        ours(torch.ones(5, dtype=torch.int64), torch.tensor([1, 1, 0, 1, 1]))


def test_nan_and_infinities_go_where_they_do_in_torch():
    def f(x):
        pairs = torch.maximum(x[:, None], x)
        chains = x.relu() + x.sign(), x.clamp(-1, 1) ** 0.5, x.sigmoid(), x.bool()
        return *chains, pairs.amax(1), pairs[1:, 1:].amin(0), F.max_pool1d(x[None], 2)

    check(f, SPECIAL)


def test_a_bad_index_raises_torchs_own_error():
    table = torch.randn(5, 3)
    ours = check(lambda t, ids: F.embedding(ids, t) + t[ids - 5], table, torch.tensor([0, 4]))
    for bad in (5, -1):
        with pytest.raises(IndexError, match="out of range"):
            ours(table, torch.tensor([0, bad]))
    assert torch.equal(ours(table, torch.tensor([1, 2])), 2 * table[1:3])


def test_results_alias_and_inputs_change_as_they_do_eagerly():
    def f(x, y):
        x[1:].mul_(2)
        z = x.t() + y
        return x[0], z, z[:, 1], z.clone(), y.clone(), z.expand(2, 4, 3)

    check(f, torch.randn(3, 4), torch.randn(4, 3))


def test_a_write_by_index_copies_its_tensor_only_if_the_copy_is_a_result():
    def f(cache, other, place, new):
        cache.index_copy_(0, place, new * 2)
        other.copy_(changed := other.index_put((place,), new))
        return cache.t().sum(0), changed[0]

    given = torch.randn(6, 3), torch.randn(6, 3), torch.tensor([4]), torch.randn(1, 3)
    left = left_to_torch(check(f, *given, lowered=False))
    assert left.keys() == {f"aten.{op}.default" for op in ("index_copy_", "index_put", "copy_")}


def test_a_result_is_a_tensor_of_its_own():
    x = torch.randn(3, 4, requires_grad=True)
    y = compiled(lambda x: x.t() * 2)(x)
    assert y._base is None and y.stride() == (1, 4)
    y.mul_(3).sum().backward()
    assert (x.grad == 6).all()
    assert y.detach().clone().resize_(100).shape == (100,)


def test_random_ops_draw_what_they_do_eagerly():
    def f(x):
        return F.dropout(x * 2, 0.5) + torch.randn_like(x) * torch.rand(4)

    ours = check(f, torch.randn(8, 4, requires_grad=True), lowered=False)
    assert len(left_to_torch(ours)) == 3


def test_what_we_lack_runs_in_torch_between_our_launches():
    def f(x):
        spectrum = torch.fft.rfft(x * 2)
        return spectrum.abs().sort().values + 1, x[:0] + 1, x.as_strided((2, 2), (1, 2), 1) * 3

    ours = check(f, torch.randn(3, 8), lowered=False)
    assert {"aten.sort.default", "aten.as_strided.default"} <= left_to_torch(ours).keys()
    assert "aten.mul.Tensor" not in left_to_torch(ours)


def test_a_segment_that_cannot_be_lowered_runs_in_torch_with_a_warning(monkeypatch):
    monkeypatch.setattr("rooftile.torch.compiler.segments.with_epilogues", None)
    x = torch.randn(3, 4)
    with pytest.warns(UserWarning, match="left a part of a graph to torch"):
        assert torch.equal(compiled(lambda x: (x.t() * 2).max(0).values)(x), x.amax(1) * 2)


def test_our_own_custom_ops_join_the_launches():
    def f(x, w):
        y = rtt.layer_norm(rtt.matmul(rtt.rms_norm(x, w[0]), w).relu(), None, w[1])
        return rtt.softmax(y, 0), rtt.log_softmax(y)

    check(f, torch.randn(3, 8), torch.randn(8, 8))


def test_a_loop_that_appends():
    def f(x):
        whole = x
        for _ in range(20):
            whole = torch.cat([whole, x])
        return whole

    check(f, torch.randn(2))


def test_sizes_that_depend_on_data_stay_in_torch():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(lambda x: (x[x * 2 > 0] + 1).sum() * x, torch.randn(9), lowered=False)


def test_an_input_that_is_laid_out_otherwise_than_traced_is_read_right():
    @torch.library.custom_op("rooftile_tests::by_columns", mutates_args=())
    def by_columns(x: torch.Tensor) -> torch.Tensor:
        return x.t().clone(memory_format=torch.contiguous_format).t()

    by_columns.register_fake(lambda x: x.new_empty(x.shape))
    x = torch.randn(3, 5)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert torch.equal(compiled(lambda x: by_columns(x) + 1)(x), x + 1)


def test_autocast_rounds_where_torch_does():
    def f(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            return F.linear(x, w).relu() * 3

    check(f, torch.randint(9, (4, 8)) / 3, torch.randint(9, (5, 8)) / 7)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_and_its_gradients_with_shared_heads_and_a_hidden_row(causal):
    def f(q, k, v, mask):
        options = {"is_causal": True} if causal else {"attn_mask": mask}
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)

    q, k, v = (torch.randn(2, heads, 5, 8, requires_grad=True) for heads in (4, 2, 2))
    check(f, q, k, v, torch.ones(5, 5, dtype=torch.bool).tril(-1))


def test_new_sizes_give_right_results_from_one_graph():
    def f(x, y):
        z = torch.cat([x, y * x.shape[0]], 1)[:, 1:]
        return z.softmax(-1).t() + torch.arange(x.shape[0]), z.mean(0), z.reshape(-1)[-3:]

    ours = compiled(f, dynamic=True)
    for n, m in [(3, 5), (4, 7), (9, 40), (3, 5)]:
        given = torch.randn(n, m), torch.randn(n, 2)
        assert_same(run(ours, given), run(f, given))
    assert not left_to_torch(ours)


def test_attention_takes_a_cache_whose_keys_and_values_each_have_a_symbol_for_their_length():
    ours = compiled(f := lambda q, k, v: F.scaled_dot_product_attention(q, k, v))
    for length in (3, 4, 5):
        given = torch.randn(1, 2, 1, 8), *torch.randn(2, 1, 2, length, 8).clone()
        torch.testing.assert_close(ours(*given), f(*given))
    assert not left_to_torch(ours)


@pytest.mark.parametrize("seed", range(3))
def test_random_programs(seed):
    assert check_program(seed)
