"""Under each of torch's tracers and transforms, a call is right or refused with a remedy."""

import pytest

import rooftile as rt
from rooftile import ops
from tests.ops.streaming import untuned  # noqa: F401

torch = pytest.importorskip("torch")

from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.testing._internal.two_tensor import TwoTensor  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

import rooftile.torch as rtt  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:There is a perform")


@rt.kernel
def double(x: rt.Tensor, out: rt.Tensor):
    out[rt.position()] = 2 * x[rt.position()]


def launch(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    double.over((4, 8))(x, out)
    return out


def through_arrays(x):
    out = torch.empty_like(x)
    double.over((4, 8))(rt.asarray(x), rt.asarray(out))
    return out


wrapped = torch.library.custom_op("test_transforms::double", launch, mutates_args=())
wrapped.register_fake(torch.empty_like)


def sample(seed=0):
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(seed))


def exported(function):
    module = type("Module", (torch.nn.Module,), {"forward": lambda self, x: function(x)})
    return torch.export.export(module(), (sample(1),), strict=False).module()


TRANSFORMS = {
    "jit.trace": lambda f: torch.jit.trace(lambda x: f(x), sample(1), check_trace=False),
    "make_fx": lambda f: make_fx(lambda x: f(x))(sample(1)),
    "pre_dispatch": lambda f: make_fx(lambda x: f(x), pre_dispatch=True)(sample(1)),
    "symbolic": lambda f: make_fx(lambda x: f(x), tracing_mode="symbolic")(sample(1)),
    "export": exported,
    "functionalize": torch.func.functionalize,
    "functionalize a view": lambda f: torch.func.functionalize(lambda x: f(x.repeat(2, 1)[4:])),
    "vmap": lambda f: lambda x: torch.vmap(f)(torch.stack([-x, x]))[1],
    "subclass": lambda f: lambda x: f(TwoTensor(-x, x)).b,
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_plain_call_is_refused_and_both_remedies_work(transform):
    x = sample()
    for function in (launch, through_arrays, ops.softmax):
        function(x)  # a warm call takes a shorter path
        with pytest.raises(rt.LaunchError, match=r"rooftile\.torch.*custom_op"):
            transform(function)(x)
    torch.testing.assert_close(transform(wrapped)(x), 2 * x)
    torch.testing.assert_close(transform(rtt.softmax)(x), x.softmax(-1))


@pytest.mark.parametrize("name", ["jit.trace", "make_fx", "pre_dispatch"])
def test_arrays_that_were_made_of_tensors_before_a_trace_are_refused_in_it(name):
    source, out = sample(), sample()
    arrays = rt.asarray(source), rt.asarray(out)

    def through_buffers(x):
        source.copy_(x)
        double.over((4, 8))(*arrays)
        return out + 0

    torch.testing.assert_close(through_buffers(sample(2)), 2 * sample(2))
    with pytest.raises(rt.LaunchError, match="is being traced"):
        TRANSFORMS[name](through_buffers)


def test_the_remedies_under_torch_func_grad_work():
    class Double(torch.autograd.Function):
        forward = staticmethod(launch)
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, grad: Double.apply(grad))

    def gradient(function):
        return torch.func.grad(lambda x: function(x).square().sum())(sample())

    with pytest.raises(rt.LaunchError, match=r"autograd\.Function that has a `setup_context`"):
        gradient(launch)
    torch.testing.assert_close(gradient(Double.apply), 8 * sample())
    with pytest.raises(rt.Error, match=r"use torch\.autograd\.grad"):
        gradient(rtt.softmax)
    x = sample().requires_grad_()
    (found,) = torch.autograd.grad(rtt.softmax(x).square().sum(), x)
    torch.testing.assert_close(found, gradient(lambda x: x.softmax(-1)))


def test_a_proxy_is_not_taken_for_a_sparse_matrix():
    with pytest.raises(rt.LaunchError, match="not Proxy: pass a NumPy array, a torch tensor"):
        torch.fx.symbolic_trace(lambda x: ops.softmax(x))


def test_tensors_with_no_data_are_refused_but_have_shapes_in_a_registered_op():
    with FakeTensorMode():
        fake = torch.empty(4, 8)
    for x, reason in (fake, "FakeTensor"), (sample().to("meta"), "meta"):
        for empty in (x, x[:0]):
            with pytest.raises(rt.LaunchError, match=reason):
                ops.softmax(empty)
        assert rtt.matmul(x, x.T).shape == (4, 4)


def test_modes_and_subclasses_that_leave_memory_alone_are_taken():
    class Tagged(torch.Tensor):
        pass

    x = sample()
    torch.testing.assert_close(ops.softmax(x.as_subclass(Tagged)), x.softmax(-1))
    for mode in (FlopCounterMode(display=False), torch.device("meta"), forward_ad.dual_level()):
        with mode:
            got = ops.softmax(x), rtt.softmax(x), wrapped(x)
        torch.testing.assert_close(got, (x.softmax(-1), x.softmax(-1), 2 * x))


@pytest.mark.parametrize("function", [launch, through_arrays, ops.softmax])
def test_a_tangent_is_refused_until_it_is_detached(function):
    x = sample()
    with forward_ad.dual_level(), torch.no_grad():
        dual = forward_ad.make_dual(x, sample(1))
        with pytest.raises(rt.LaunchError, match="tangent"):
            function(dual)
        torch.testing.assert_close(function(dual.detach()), function(x))
    for transform in (torch.func.jacfwd, torch.func.jacrev):
        with pytest.raises(rt.LaunchError, match=r"torch\.func"):
            transform(function)(x)


def test_a_function_with_its_own_jvp_may_launch():
    class Double(torch.autograd.Function):
        forward = staticmethod(launch)
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        jvp = staticmethod(lambda ctx, tangent: 2 * tangent)

    x, step = sample(), sample(1)
    with forward_ad.dual_level():
        got = forward_ad.unpack_dual(Double.apply(forward_ad.make_dual(x, step)))
        torch.testing.assert_close(tuple(got), (2 * x, 2 * step))
    torch.testing.assert_close(torch.func.jvp(Double.apply, (x,), (step,)), (2 * x, 2 * step))


REGISTERED = {
    "matmul": lambda x: torch.ops.rooftile.matmul(torch.ones(2, 4), x),
    "softmax": lambda x: torch.ops.rooftile.softmax(x, -1),
    "layer_norm": lambda x: torch.ops.rooftile.layer_norm(torch.ones(2, 8), None, x[0], 1e-5),
    "attention": lambda x: torch.ops.rooftile.attention(x, x, x, None, False, None),
    "vmap": lambda x: torch.vmap(rtt.softmax)(x),
}


@pytest.mark.parametrize("function", REGISTERED.values(), ids=REGISTERED)
def test_a_registered_op_refuses_a_tangent_however_it_comes(function):
    def jvp(x):
        return torch.func.jvp(function, (x,), (x,))[1]

    def of_the_outer_level(x):
        inner = lambda x: torch.func.jvp(lambda y: y * function(x).sum(), (x,), (x,))[1]  # noqa: E731
        return torch.func.jvp(inner, (x,), (x,))

    for call in (jvp, torch.func.jacfwd(function), of_the_outer_level):
        with pytest.raises(rt.Error, match="no forward-mode"):
            call(sample())


def test_a_tangent_is_refused_in_a_backward_pass():
    x = sample().requires_grad_()
    y = rtt.softmax(x)
    with forward_ad.dual_level(), pytest.raises(rt.Error, match="no forward-mode"):
        y.backward(forward_ad.make_dual(sample(1), sample(2)))
