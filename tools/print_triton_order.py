"""Prints the order of fences, barriers and waits in Triton's attention for sm_90. It needs no GPU.

    pip install triton==3.9.0
    PYTHONPATH=. python tools/print_triton_order.py > tests/ops/triton_order.txt

Each line is one loop of the PTX. tests/ops/test_attention_matrices.py compares ours with them.
"""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tests.ops.sass import ordering_in_loops


@triton.jit
def attention(q, k, v, out, keys, by_role: tl.constexpr):
    first = tl.program_id(0) * 128
    queries = tl.make_tensor_descriptor(q, [keys, 128], [128, 1], [128, 128]).load([first, 0])
    k = tl.make_tensor_descriptor(k, [keys, 128], [128, 1], [128, 128])
    v = tl.make_tensor_descriptor(v, [keys, 128], [128, 1], [128, 128])
    out = tl.make_tensor_descriptor(out, [keys, 128], [128, 1], [128, 128])
    top, total = tl.full([128], -1e30, tl.float32), tl.zeros([128], tl.float32)
    mixed = tl.zeros([128, 128], tl.float32)
    for at in tl.range(0, keys, 128, warp_specialize=by_role):
        scores = tl.dot(queries, k.load([at, 0]).T)
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
        top, total = higher, total * fade + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(tl.bfloat16), v.load([at, 0]), mixed * fade[:, None])
    out.store([first, 0], (mixed / total[:, None]).to(tl.bfloat16))


def main() -> None:
    signature = dict.fromkeys(("q", "k", "v", "out"), "*bf16")
    signature |= {"keys": "i32", "by_role": "constexpr"}
    for name, by_role in (("roles", True), ("lockstep", False)):
        source = ASTSource(attention, signature, {"by_role": by_role})
        options = {"num_warps": 4 if by_role else 8, "num_stages": 2}
        built = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)
        for loop in ordering_in_loops(built.asm["ptx"]):
            print(f"{name}: {' '.join(loop)}")


if __name__ == "__main__":
    main()
