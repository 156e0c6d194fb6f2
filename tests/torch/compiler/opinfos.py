"""torch's own samples of the ops that are lowered, beside eager torch.

python -m tests.torch.compiler.opinfos [--types float32,int64] [--samples N] [--grad] [OP ...]
"""

import argparse
import sys
import warnings
from contextlib import suppress

import torch
from torch.testing._internal.common_methods_invocations import op_db

from rooftile.torch.compiler.backend import graphs_of
from tests.torch.compiler.comparing import assert_same, compiled, left_to_torch, run

F = "nn.functional."
NAMES = [
    *"""
    abs add addcdiv addcmul addmm addmv all amax amin any arange argmax argmin atan2 baddbmm
    bfloat16 bitwise_and bitwise_not bitwise_or bitwise_xor bmm bool byte cat ceil chunk clamp
    clamp_max clamp_min clone constant_pad_nd contiguous cos cumsum div dot double eq erf erfc exp
    exp2 expand expm1 fill flatten flip float floor floor_divide fmod full full_like gather ge gt
    half index_select int isinf isnan le lerp linalg.vector_norm log log10 log1p log2 log_softmax
    logical_and logical_not logical_or logical_xor logsumexp long lt masked_fill matmul max maximum
    mean min minimum mm mul mv nan_to_num narrow native_layer_norm ne neg new_full new_ones
    new_zeros ones ones_like permute pow reciprocal remainder repeat reshape roll round rsqrt rsub
    scalar_tensor select select_scatter sgn sigmoid sign sin slice slice_scatter softmax split
    split_with_sizes sqrt squeeze stack std std_mean sub sum t tan tanh transpose tril triu trunc
    true_divide vdot unbind unsqueeze var var_mean view
    where zeros zeros_like __getitem__ __rpow__ scatter
    torch.ops.aten._safe_softmax.default
    """.split(),
    *(
        F + name
        for name in """
        adaptive_avg_pool2d adaptive_avg_pool3d avg_pool1d avg_pool2d avg_pool3d batch_norm
        binary_cross_entropy_with_logits conv1d conv2d conv3d cross_entropy elu embedding gelu glu
        group_norm hardsigmoid hardswish hardtanh huber_loss interpolate layer_norm leaky_relu
        linear logsigmoid max_pool1d max_pool2d max_pool3d mish mse_loss nll_loss pad
        pixel_shuffle pixel_unshuffle prelu relu relu6 rms_norm scaled_dot_product_attention silu
        smooth_l1_loss softplus threshold
        """.split()
    ),
]
# Those of torch's tests of Inductor. In narrow floats, a decomposed op rounds more than once.
TOLERANCES = {
    torch.float32: {"rtol": 1.3e-5, "atol": 1.5e-5},
    torch.float16: {"rtol": 1e-2, "atol": 2e-3},
    torch.bfloat16: {"rtol": 2e-2, "atol": 2e-2},
}


def calls_of(info, dtype, most, grad):
    """Samples that eager torch takes, evenly spread."""
    torch.manual_seed(0)
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=grad))
    samples = samples[:: max(1, len(samples) // most)][:most]
    for sample in samples:
        if not sample.kwargs.get("sparse") and not sample.kwargs.get("dropout_p"):
            yield (sample.input, *sample.args), sample.kwargs


def _each(op, calls):
    return [op(*args, **kwargs) for args, kwargs in calls]


def problems(info, dtype, most, grad=False, dynamic=False):
    """What differs from eager torch. All samples go into one graph, which is far quicker."""
    calls = list(calls_of(info, dtype, most, grad))
    op = getattr(torch.nn.functional, info.name.removeprefix(F)) if F in info.name else info.op

    def attempt(chosen, compiler):
        torch.compiler.reset()
        function = compiler(lambda calls: _each(op, calls))
        assert_same(run(function, (chosen,)), expected(chosen), **TOLERANCES.get(dtype, {}))
        return function

    def expected(chosen):
        return run(lambda calls: _each(op, calls), (chosen,))

    def ours(chosen):
        function = attempt(chosen, lambda f: compiled(f, dynamic=dynamic))
        reasons = left_to_torch(function)
        assert not any("failed with" in reason for reason in reasons.values()), reasons
        return reasons if graphs_of(function) else {"all": "Dynamo captured nothing"}

    with suppress(Exception):
        return [], ours(calls)
    found, sound = [], []
    for chosen in [*([call] for call in calls), sound]:
        try:
            ours(chosen) if chosen else None
            sound += chosen * (chosen is not sound)
        except Exception as error:
            try:  # torch's own tracing has faults, which no back end can see
                attempt(chosen, lambda f: torch.compile(f, backend="aot_eager", dynamic=dynamic))
            except Exception:
                continue
            shown = [([getattr(x, "shape", x) for x in args], named) for args, named in chosen]
            found.append(f"{info.full_name} {dtype} {shown}: {str(error)[:600]}")
    return found, {}


def infos_named(names):
    return [info for info in op_db if info.name in names]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--types", default="float32,bfloat16,float64,int64,uint8,bool")
    parser.add_argument("--samples", type=int, default=40)
    parser.add_argument("--grad", action="store_true")
    parser.add_argument("--dynamic", action="store_true")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    failed = 0
    for info in infos_named(given.names):
        for dtype in (getattr(torch, name) for name in given.types.split(",")):
            grad = given.grad and info.supports_autograd and dtype.is_floating_point
            if dtype in info.supported_dtypes("cpu"):
                found, left = problems(info, dtype, given.samples, grad, given.dynamic)
                print(info.full_name, dtype, "FAILED" if found else "ok", left or "", flush=True)
                print(*found, sep="\n", end="\n" * bool(found))
                failed += len(found)
    print(f"{failed} samples differ")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
