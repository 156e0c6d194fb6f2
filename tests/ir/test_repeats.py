"""A cube of one unit uses a load's value again, unless something may have changed its memory."""

import importlib.util
import random

import numpy as np
import pytest

from rooftile.ir.passes import pipeline
from rooftile.ir.passes.repeats import reuse_loads


def statements(rng, depth):
    def element():
        return f"{rng.choice('abt')}[{rng.randrange(2)}]"

    for _ in range(rng.randint(2, 4)):
        kind = rng.randrange(6 if depth else 3)
        if kind < 2:
            yield f"total = (3 * total + {element()} + 2 * {element()}) % 1009"
        elif kind == 2:
            yield f"{element()} = total + {rng.randrange(9)}"
        else:
            yield ("if total % 2:", "for _ in range(n):", "for _ in range(n):")[kind - 3]
            yield from (f"    {line}" for line in statements(rng, depth - 1))
            if kind == 5:
                yield "    if total % 3 == 0: break"


@pytest.mark.parametrize("seed", range(8))
def test_random_loads_and_stores_give_what_python_gives(seed, tmp_path, monkeypatch):
    rng, reused = random.Random(seed), []
    monkeypatch.setattr(pipeline, "reuse_loads", lambda p: reused.append(reuse_loads(p)) or True)
    body = "".join(f"    {line}\n" for _ in range(3) for line in statements(rng, 2))
    (tmp_path / "m.py").write_text(
        "import rooftile as rt\n@rt.function\n"
        f"def f(a, b, t, n):\n    t[0] = t[1] = total = 1\n{body}    return total\n"
        "@rt.kernel\ndef k(a, b, n, out):\n    out[0] = f(a, b, rt.local(2, rt.i64), n)\n"
    )
    spec = importlib.util.spec_from_file_location("m", tmp_path / "m.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    for start in (0, 1, 2):  # where `b` lies in the memory of `a`
        ours, theirs, out = np.arange(4), np.arange(4), np.zeros(1, np.int64)
        module.k[1, 1](ours, ours[start:], 3, out)
        assert out[0] == module.f(theirs, theirs[start:], [0, 0], 3)
        assert ours.tolist() == theirs.tolist()
    assert reused == [True]
