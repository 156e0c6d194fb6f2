"""What became of a kernel's accesses and checks, for its report."""

from __future__ import annotations

from rooftile.backends.cpu.codegen.facts import Facts, Irregular
from rooftile.backends.cpu.codegen.ledger import UpdateLedger
from rooftile.ir.analyses.uniformity import Agreement
from rooftile.ir.nodes import Op
from rooftile.ir.report.outcome import CodeOutcome


def describe(copies: list[Facts], emitted: dict[Op, str], ledger: UpdateLedger) -> CodeOutcome:
    """`copies` are the code that most units run, and then that which serves each queue."""
    ways, masked = {}, set()
    for facts in copies:
        for op in facts.program.body.walk():
            if op.kind == "check":
                ways[op] = _check(facts, op.args[0])
            elif op.kind in ("load", "store"):
                ways[op] = emitted.get(op) or facts.way(op)
            elif op.kind == "atomic":
                ways[op] = emitted.get(op, "per unit")
            if op in ways and facts.uniformity.control[op] is Agreement.VARYING:
                masked.add(op)
    updates = dict.fromkeys(ledger.updated, "locked")
    for buffer, to in ledger.destinations.items():
        updates[buffer] = "owned" if to.owned else "private" if to.how else "alone"
    return CodeOutcome(copies[0].lanes, ways, masked, True, updates)


def _check(facts: Facts, test: Op) -> str:
    """A test of values that lie on a line is made at the plane's ends."""
    on_line = test.args and all(isinstance(facts.strides[arg], int) for arg in test.args)
    shared = facts.strides[test] is not Irregular.VARYING or on_line
    return "per plane" if shared and facts.lanes > 1 else "per unit"
