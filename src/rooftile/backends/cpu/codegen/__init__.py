"""From a program to LLVM IR, with a plane's units as SIMD lanes.

A module has two functions. `tasks(args)` counts a launch's independent tasks, and
`run(args, begin, end, scratch, context)` runs some of them, returning 1 after a fault and else 0.
A kernel whose atomics update arguments has two more, which `postponing.py` writes.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from rooftile.backends.cpu.codegen import cubes, invariants, over, pieces, postponing, slots
from rooftile.backends.cpu.codegen.frame import ARGS, CONTEXT, SCRATCH, TaskFrame
from rooftile.backends.cpu.codegen.grouping import lower_to_lanes
from rooftile.backends.cpu.codegen.ledger import UpdateLedger
from rooftile.backends.cpu.codegen.outcome import describe
from rooftile.backends.cpu.codegen.text import LlvmDeclarations, Reg
from rooftile.backends.cpu.codegen.workspace import updated_arrays
from rooftile.backends.cpu.machine import SCHEDULED, Machine
from rooftile.errors import CompileError
from rooftile.ir.analyses.uniformity import divergent_barriers
from rooftile.ir.nodes import Program
from rooftile.ir.passes.rows import update_whole_rows
from rooftile.ir.report.outcome import CodeOutcome

_MAX_WHOLE_EFFORT = 20_000  # a longer function is cut into pieces
_PAGE = 4096


class LlvmModule(NamedTuple):
    text: str
    scratch_bytes: int  # that each thread needs
    pieces: tuple[str, ...]  # further modules, which a long kernel's `run` calls
    outcome: Callable[[], CodeOutcome]
    exports: tuple[str, ...]


def emit(program: Program, machine: Machine) -> LlvmModule:
    ledger = UpdateLedger(updated_arrays(program))
    if ledger.updated:
        program, ledger.queues = slots.queue_counters(program)
        program = update_whole_rows(program, machine.vector_bytes)
    plan = lower_to_lanes(program, machine)
    facts, declarations = plan.edge, LlvmDeclarations()
    _refuse_divergent_barriers(facts.program)
    launch = over.OverLaunch(plan) if program.over_rank else cubes

    def new_frame() -> TaskFrame:
        return TaskFrame(facts, machine, declarations, ledger)

    runner, begin, end = new_frame(), Reg("%begin", "i64"), Reg("%end", "i64")
    if ledger.updated:
        postponing.run_groups(runner, begin, end, launch.run_tasks)
    else:
        launch.run_tasks(runner, begin, end)
    runner.code.do("ret i32 0")
    runner.code.start(runner.failed)
    runner.code.do("ret i32 1")

    counter = new_frame()
    counter.code.do(f"ret {postponing.groups(counter, launch.count_tasks(counter))[1]}")
    others = {"tasks": counter.code.function(f"i64 @tasks({ARGS})")}
    if ledger.updated:
        others["prepare"] = postponing.prepare(new_frame(), launch.count_tasks)
        others["finish"] = postponing.finish(new_frame())
    for queue in ledger.queues:
        slots.serve(runner, queue)

    parameters = f"{ARGS}, {begin}, {end}, ptr noalias align {_PAGE} {SCRATCH.name}, {CONTEXT}"
    scratch_bytes = runner.scratch_bytes
    is_whole = runner.code.effort <= _MAX_WHOLE_EFFORT
    is_scheduled = is_whole and facts.is_scheduled
    if is_scheduled:
        runner.code.lines = invariants.hoisted(runner.code.lines)
    if is_whole:
        functions = [runner.code.function(f"i32 @run({parameters})")]
    else:
        scratch_bytes += -scratch_bytes % _PAGE
        kept = f"getelementptr i8, {SCRATCH}, i64 {scratch_bytes}"
        functions, kept_bytes = pieces.cut(runner.code, "run", parameters, kept)
        scratch_bytes += kept_bytes
    functions[0] = "".join(others.values()) + functions[0]
    text, *rest = declarations.modules(functions)
    text = SCHEDULED * is_scheduled + text
    outcome = partial(describe, [plan.main, *ledger.served], runner.ways, ledger)
    return LlvmModule(text, scratch_bytes, tuple(rest), outcome, ("run", *others))


def _refuse_divergent_barriers(program: Program) -> None:
    for op in divergent_barriers(program):
        group = op.kind.removeprefix("sync_")
        raise CompileError(
            f"some units of a {group} may not reach this {op.kind}(): a branch, a loop bound or an "
            "early exit before it depends on the unit. Move the barrier out of that branch or "
            "loop, and guard the work instead of returning early."
            + (f"\n{op.site}" if op.site else "")
        )
