"""Launches in torch's graph, beside torch's own ops."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import rooftile as rt
from tests.gradients import programs
from tests.gradients.test_tape import LARGE, SIZES, add_product, advance, multiply


def leaf(n, value, **options):
    return torch.full((n,), float(value), requires_grad=True, **options)


def times(a, b):
    multiply.over(len(a))(a, b, out := torch.empty(len(a), dtype=a.dtype))
    return out


def powers(x, rate, steps=4):
    """`x * rate ** steps`, in two buffers."""
    now, later = x.clone(), torch.empty_like(x)
    for _ in range(steps):
        multiply.over(len(x))(now, rate, later)
        now, later = later, now
    return now


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_on_reused_buffers_agree_with_torch(seed):
    programs.check(seed, programs.in_torch)
    with programs.as_if_large():
        programs.check(seed, programs.in_torch)


@SIZES
@pytest.mark.parametrize("how", ["plainly", "reentrant", "not reentrant", "hooks"])
def test_reused_buffers_under_checkpoints_and_hooks(n, how):
    x, rate = leaf(n, 2), leaf(n, 3)
    if how == "hooks":
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.clone):
            y = powers(powers(x, rate), rate)
    else:
        run = (
            powers
            if how == "plainly"
            else partial(checkpoint, powers, use_reentrant=how == "reentrant")
        )
        y = run(run(x, rate), rate)
    y.sum().backward()
    assert (x.grad == 3**8).all() and (rate.grad == 2 * 8 * 3**7).all()


def test_hooks_are_given_one_copy_of_each_value():
    x, constant, seen = leaf(5, 2), torch.full((5,), 3.0), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: seen.append(x) or x, lambda x: x):
        powers(x, constant)
    assert len(seen) == 4 and len({x.data_ptr() for x in seen}) == 1


def test_a_large_tensor_is_copied_only_when_a_launch_writes_it(monkeypatch):
    from rooftile.runtime import mirrors

    copies, copy_of = [], mirrors.copy_of
    monkeypatch.setattr(mirrors, "copy_of", lambda *args: copies.append(1) or copy_of(*args))
    rate, history, constant = leaf(LARGE, 2), torch.ones(6, LARGE), torch.full((LARGE,), 3.0)
    for _ in range(3):
        multiply.over(LARGE)(history[0], constant, constant)  # which makes its list
    advance.over(LARGE)(history, 0, rate)
    for t in range(1, 5):
        multiply.over(LARGE)(history[t], rate, history[t + 1])
    loss = (times(history[5], constant) + times(rate, constant)).sum()
    assert not copies
    multiply.over(LARGE)(torch.zeros(LARGE), constant, constant)  # it needs no gradient itself
    assert len(copies) == 1
    loss.backward()
    assert (rate.grad == 3 * (5 * 2**4 + 1)).all()


@SIZES
def test_torchs_own_writes_give_the_right_gradient_or_an_error(n):
    x, constant = leaf(n, 2), torch.full((n,), 3.0)
    loss = times(x, constant).sum()
    constant.fill_(5)
    if n == LARGE:
        with pytest.raises(RuntimeError, match=r"needs what b held.*inplace"):
            loss.backward()
    else:
        loss.backward()
        assert (x.grad == 3).all()


@SIZES
def test_torch_may_clear_a_sum(n):
    x, force, loss = leaf(n, 2), torch.zeros(n), 0
    for _ in range(3):
        add_product.over(n)(x, x, force)
        loss = loss + times(force, x).sum()
        force.zero_()
    loss.backward()
    assert (x.grad == 36).all()


def test_a_saved_tensor_may_move_and_a_numpy_input_may_change():
    x, moved, host = leaf(LARGE, 2), torch.full((LARGE,), 3.0), np.full(LARGE, 5, np.float32)
    loss = times(times(x, moved), host).sum()
    moved.share_memory_()
    host[:] = 0
    loss.backward()
    assert (x.grad == 15).all()


def test_a_buffer_serves_one_iteration_after_another():
    x, out = leaf(5, 3), torch.empty(5)
    for _ in range(3):
        multiply.over(5)(x.exp().log(), x, out)
        out.sum().backward()
    torch.testing.assert_close(x.grad, torch.full((5,), 18.0))


def test_a_graph_is_freed_unless_it_is_retained():
    x = leaf(5, 3)
    loss = powers(x, x).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert (x.grad == 2 * 5 * 3**4).all()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


@rt.kernel
def scale(x, rate):
    i = rt.position()
    x[i] = x[i] * rate[i]


def test_a_gradient_that_someone_else_holds_is_left_alone():
    x, rate, seen, seed = leaf(5, 2), torch.full((5,), 3.0), [], torch.ones(5)
    y = x.clone()
    scale.over(5)(y, rate)
    y.register_hook(lambda gradient: seen.append(gradient.detach()))
    scale.over(5)(y, rate)
    of_x, of_y = torch.autograd.grad(y, [x, y], seed)
    assert [g[0].item() for g in (seed, of_y, *seen, of_x)] == [1, 1, 3, 9]


def test_readers_of_one_tensor_that_a_pass_leaves_out_get_nothing():
    x = leaf(5, 2)
    first, second, third = (times(x, torch.full((5,), n)) for n in (1.0, 10.0, 100.0))
    second.grad_fn.register_hook(lambda given, _: (None, -given[1]))
    for outputs, expected in [((first, third), 101), ((first, second, third), 91), ((third,), 100)]:
        assert (torch.autograd.grad(sum(outputs).sum(), x, retain_graph=True)[0] == expected).all()


@rt.struct
class Pair:
    wide: rt.Tensor
    step: rt.f64


@rt.kernel
def mixed(pair, others, plain: float, out, turned):
    i, j = rt.position()
    z, narrow = others
    out[i, j] = pair.wide[i, j] * pair.step * narrow[j] + abs(z[i]) * plain
    if j == 0:
        turned[i] = z[i] * z[i]


def test_structs_broadcasts_numbers_complex_numbers_and_narrow_floats():
    torch.manual_seed(0)
    kinds = [(3, torch.float64), ((), torch.float32), (2, torch.complex128), (3, torch.bfloat16)]
    given = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape, dtype in kinds]
    given.append(torch.tensor(0.5, dtype=torch.float64, requires_grad=True))
    row, step, z, narrow, plain = given
    out, turned = torch.empty(3, 2, dtype=torch.float64).T, torch.empty(2, dtype=z.dtype)
    mixed.over((2, 3))(Pair(row.expand(2, 3), step), (z, narrow), plain, out, turned)
    twin = row * step.double() * narrow.double() + z.abs()[:, None] * plain, z * z
    got, expected = (
        torch.autograd.grad(a.square().sum() + (b.conj() * (1 + 2j)).real.sum(), given)
        for a, b in ((out, turned), twin)
    )
    torch.testing.assert_close(got, expected)
    with torch.no_grad():
        mixed.over((2, 3))(Pair(row.expand(2, 3), step), (z, narrow), plain, out.zero_(), turned)
    torch.testing.assert_close(out, twin[0])


def test_an_empty_batch_gives_gradients_of_zero():
    x, rate = leaf(0, 1), leaf(5, 2)
    of_x, of_rate = torch.autograd.grad(times(x, rate).sum(), [x, rate])
    assert of_x.shape == (0,) and of_rate.tolist() == [0] * 5


def test_only_the_argument_that_needs_it_gets_a_gradient():
    x = leaf(5, 3)
    times(x.detach(), x).sum().backward()
    assert (x.grad == 3).all()


def test_graphs_and_tuned_functions_are_recorded():
    @rt.autotune([{"turned": False}, {"turned": True}])
    def tuned(a, b, out, *, turned):
        add_product.over(len(a))(*((b, a) if turned else (a, b)), out)

    step = rt.graph(lambda a, b, out: add_product.over(len(a))(a, b, out))
    x, out = leaf(5, 3), torch.zeros(5)
    for _ in range(3):
        step(x.detach(), x.detach(), out)
    for _ in range(2):
        step(x, x, out)
        tuned(x, x, out)
    out.sum().backward()
    assert (x.grad == 24).all() and (out == 63).all()


def inference_tensor():
    with torch.inference_mode():
        return torch.zeros(5)


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: leaf(5, 0), "is a leaf that requires grad"),
        (lambda: leaf(9, 0)[:5], "is a view of a leaf"),
        (lambda: torch.zeros(2, 5).unbind()[0], "a view that torch lets no op write"),
        (lambda: np.zeros(5, np.float32), "no torch tensor"),
        (lambda: rt.asarray(torch.zeros(5)), "no torch tensor"),
        (lambda: torch.zeros(1).expand(5), "share memory"),
        (inference_tensor, "inference_mode"),
    ],
)
def test_an_output_that_can_take_no_gradient_is_not_written(make, problem):
    x, out = leaf(5, 3), make()
    with pytest.raises(rt.LaunchError, match=problem):
        multiply.over(5)(x, x, out)
    assert (out == 0).all()


def test_other_kinds_of_gradient_are_refused():
    x = leaf(5, 3)
    with pytest.raises(rt.LaunchError, match="create_graph"):
        torch.autograd.grad(times(x, x).sum(), x, create_graph=True)
    with pytest.raises(rt.LaunchError, match=r"torch\.func"):
        torch.func.grad(lambda x: times(x, x).sum())(x)
    with pytest.raises(rt.LaunchError, match=r"torch\.func"):
        torch.vmap(lambda y: y * times(x, x))(torch.ones(2, 5))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(rt.LaunchError, match="tangent"):
        times(torch.autograd.forward_ad.make_dual(x, torch.ones(5)), x)
    with rt.Tape(), pytest.raises(rt.LaunchError, match="Tape is recording"):
        times(x, x)
