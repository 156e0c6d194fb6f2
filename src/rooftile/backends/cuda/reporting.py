"""Handlers for checks and prints, which write the records of `report_layout`.

A unit that fails a check returns. Hardware releases the barriers and plane operations that wait
only for units that have ended, and a trap would ruin the context for the whole process. In a kernel
with primitives, `carrying_on` takes over.
"""

from __future__ import annotations

from collections.abc import Sequence

from rooftile.backends.cuda import report_layout as layout
from rooftile.backends.cuda.expressions import to_word
from rooftile.backends.cuda.writer import Handler, Writer
from rooftile.ir.nodes import Op

_FAIL = f"""
template <class... Words> DEVICE void fail(u64* report, u64 launch, Words... words) {{
  u64* const failed = report + {layout.FAILED} + launch % {layout.MAX_LAUNCHES};
  if (atomicExch(failed, launch) == launch) return;
  const u64 record = atomicAdd(report + {layout.FAULTS}, 1ull);
  if (record >= {layout.FAULT_RECORDS}) return;
  volatile u64* next = report + {layout.RECORDS} + record * {layout.RECORD_WORDS};
  *next = launch;
  ((*++next = words), ...);
}}
"""


def _record(w: Writer, message: int, fields: Sequence[Op]) -> list[str]:
    w.use_report()
    return [str(message), *(to_word(w.name(field), field.dtype, "u64") for field in fields)]


def failing(w: Writer, check: Op) -> str:
    """The call that records a check's failure."""
    words = ", ".join(_record(w, check.attr, check.args[1:]))
    w.require(_FAIL)
    return f"fail(report, launch + *turn, {words})"


def _check(w: Writer, op: Op) -> None:
    w.line(f"if (__builtin_expect(!{w.name(op.args[0])}, 0)) return {failing(w, op)};")


def _print(w: Writer, op: Op) -> None:
    words, at = ["launch + *turn", *_record(w, op.attr, op.args)], w.fresh()
    w.line(f"const u64 {at} = atomicAdd(report + {layout.PRINTED}, {len(words)}ull);")
    with w.braces(f"if ({at} <= {layout.PRINT_WORDS - len(words)})"):
        for i, word in enumerate(words):
            w.line(f"report[{at} + {layout.PRINTS + i}] = {word};")


HANDLERS: dict[str, Handler] = {"check": _check, "print": _print}
