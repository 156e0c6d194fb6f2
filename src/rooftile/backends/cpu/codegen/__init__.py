"""From a program to LLVM IR, with a plane's units as SIMD lanes.

A module has two functions. `tasks(args)` counts a launch's independent tasks, and
`run(args, begin, end, scratch, context)` runs some of them, returning 1 after a fault and else 0.
"""

from __future__ import annotations

from dataclasses import dataclass

from rooftile.backends.cpu.codegen import atomics, cubes, over, pieces
from rooftile.backends.cpu.codegen.frame import ARGS, CONTEXT, SCRATCH, TaskFrame
from rooftile.backends.cpu.codegen.grouping import lower_to_lanes
from rooftile.backends.cpu.codegen.text import LlvmDeclarations, Reg
from rooftile.backends.cpu.machine import Machine
from rooftile.errors import CompileError
from rooftile.ir.analyses.uniformity import divergent_barriers
from rooftile.ir.nodes import Op, Program

_MAX_WHOLE_EFFORT = 20_000  # a longer function is cut into pieces
_PAGE = 4096


@dataclass(frozen=True)
class LlvmModule:
    text: str
    scratch_bytes: int  # that each thread needs
    pieces: tuple[str, ...]  # further modules, which a long kernel's `run` calls
    program: Program  # the lowered code that most units run,
    lanes: int  # how many of them run it side by side,
    ways: dict[Op, str]  # and what each of its accesses became
    exports: tuple[str, ...] = ("tasks", "run")


def emit(program: Program, machine: Machine) -> LlvmModule:
    plan = lower_to_lanes(program, machine)
    facts, declarations = plan.edge, LlvmDeclarations()
    _refuse_divergent_barriers(facts.program)
    launch = over.OverLaunch(plan) if program.over_rank else cubes

    counter = TaskFrame(facts, machine, declarations)
    counter.code.do(f"ret {launch.count_tasks(counter)}")

    runner, begin, end = (
        TaskFrame(facts, machine, declarations),
        Reg("%begin", "i64"),
        Reg("%end", "i64"),
    )
    atomics.open_tallies(runner)
    launch.run_tasks(runner, begin, end)
    atomics.flush_tallies(runner)
    runner.code.do("ret i32 0")
    runner.code.start(runner.failed)
    runner.code.do("ret i32 1")

    parameters = f"{ARGS}, {begin}, {end}, ptr noalias align {_PAGE} {SCRATCH.name}, {CONTEXT}"
    scratch_bytes = runner.scratch_bytes
    if runner.code.effort <= _MAX_WHOLE_EFFORT:
        functions = [runner.code.function(f"i32 @run({parameters})")]
    else:
        scratch_bytes += -scratch_bytes % _PAGE
        kept = f"getelementptr i8, {SCRATCH}, i64 {scratch_bytes}"
        functions, kept_bytes = pieces.cut(runner.code, "run", parameters, kept)
        scratch_bytes += kept_bytes
    functions[0] = counter.code.function(f"i64 @tasks({ARGS})") + functions[0]
    text, *rest = declarations.modules(functions)
    return LlvmModule(
        text, scratch_bytes, tuple(rest), plan.main.program, plan.main.lanes, runner.ways
    )


def _refuse_divergent_barriers(program: Program) -> None:
    for op in divergent_barriers(program):
        group = op.kind.removeprefix("sync_")
        raise CompileError(
            f"some units of a {group} may not reach this {op.kind}(): a branch, a loop bound or an "
            "early exit before it depends on the unit. Move the barrier out of that branch or "
            "loop, and guard the work instead of returning early."
            + (f"\n{op.site}" if op.site else "")
        )
