import numpy as np

import rooftile as rt
from tests.extras import optional

torch = optional("torch")
KINDS = {
    "numpy": np.array,
    "torch": lambda x: torch.tensor(x),
    "array": lambda x: rt.asarray(np.array(x)),
}


@rt.kernel
def axpy(a, x, y, out):
    i = rt.position()
    out[i] = a * x[i] + y[i]


def plus(x, y, a=1):
    out = rt.empty(x.shape, x.dtype)
    axpy.over(x.shape)(a, x, y, out)
    return out


def data(*shape, seed=0):
    return np.random.default_rng(seed).integers(-9, 10, shape).astype(np.float32)


def host(x):
    return x if isinstance(x, np.ndarray | np.generic) else x.numpy()
