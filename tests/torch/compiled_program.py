"""Uses Rooftile under `torch.compile`, in a new process. The arguments are imported first."""

import importlib
import sys
import warnings
from pathlib import Path

for name in sys.argv[1:]:
    importlib.import_module(name)

import torch  # noqa: E402
from torch._dynamo.symbolic_convert import InstructionTranslatorBase  # noqa: E402

import rooftile as rt  # noqa: E402

traced = []
translate = InstructionTranslatorBase.run


def note_and_translate(self):
    traced.append(self.f_code)
    return translate(self)


InstructionTranslatorBase.run = note_and_translate


def twice(value):
    return 2 * value


@rt.kernel
def double(x: rt.Tensor, out: rt.Tensor):
    if (i := rt.cube_pos() * rt.cube_dim() + rt.unit_pos()) < x.shape[0]:
        out[i] = twice(x[i])


@rt.kernel
def copy(x: rt.Tensor, out: rt.Tensor):
    out[rt.position()] = x[rt.position()]


@rt.autotune([{"units": 8}, {"units": 16}])
def tuned_double(x, *, units):
    out = torch.empty_like(x)
    double[rt.cdiv(len(x), units), units](x, out)
    return out


class Layer(torch.nn.Module):
    def forward(self, x):
        out = torch.empty_like(x)
        copy.over(len(x))(x + 1, out)
        double[rt.cdiv(len(x), 8), 8](out, rt.asarray(out)[:])
        return tuned_double(out.sin()) + 1


def in_a_loop(x):  # Dynamo gives up on this function, and is then offered each one that it calls
    for _ in range(2):
        with rt.settings(tune_effort="off"):
            x = rt.ops.gelu(x + 1)
    return x


def gelu(x):
    return torch.nn.functional.gelu(x + 1)


with warnings.catch_warnings(record=True, action="always") as seen:
    layer = torch.compile(Layer(), backend="eager")
    for n in (20, 33):
        x = torch.linspace(-1, 1, n)
        torch.testing.assert_close(layer(x), 2 * (2 * (x + 1)).sin() + 1)
    torch.testing.assert_close(torch.compile(in_a_loop, backend="eager")(x), gelu(gelu(x)))
    torch._dynamo.reset()
    torch.testing.assert_close(torch.compile(tuned_double, backend="eager")(x), 2 * x)
    with rt.settings(tune_effort="off"):
        torch.testing.assert_close(torch.compile(rt.ops.gelu, backend="eager")(x + 1), gelu(x))

assert not [str(w.message) for w in seen if "Dynamo" in str(w.message)]
ours = [code for code in traced if Path(rt.__file__).parent in Path(code.co_filename).parents]
assert not ours, ours
names = {code.co_name for code in traced}
assert "forward" in names and not names & {"twice", "copy", "double", "tuned_double", "dispatch"}, (
    names
)
