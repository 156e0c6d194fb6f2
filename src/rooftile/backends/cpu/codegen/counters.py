"""Keeps a loop's counters scalar, although its lanes leave at different times.

In `while escaping(z): n += 1`, all the lanes still in the loop agree on `n`. So the loop counts in
a slot of its own, which is uniform, and each lane copies the count as it leaves.
"""

from __future__ import annotations

from rooftile.ir.nodes import VOID, Block, Op, Program, Slot

_MAX_EXITS = 4  # each gets a copy of each counter


def separate_counters(program: Program) -> None:
    _visit(program.body, {})


def _visit(block: Block, known: dict[Slot, Op]) -> None:
    """`known` has the constants that slots are sure to hold."""
    for op in list(block.ops):
        if op.kind == "set" and op.args[0].kind == "const":
            known[op.attr] = op.args[0]
        elif op.kind == "set":
            known.pop(op.attr, None)
        elif op.blocks:
            nested = [inner for child in op.blocks for inner in child.walk()]
            changed = dict.fromkeys(inner.attr for inner in nested if inner.kind == "set")
            starts = {slot: known.pop(slot) for slot in changed if slot in known}
            repeats = op.kind in ("for", "loop")
            if repeats and not any(inner.kind in ("for", "loop") for inner in nested):
                _separate(op, nested, starts)
            else:
                for child in op.blocks:
                    _visit(child, {} if repeats else dict(starts))


def _separate(loop: Op, nested: list[Op], starts: dict[Slot, Op]) -> None:
    own_labels = {op.attr for op in nested if op.kind == "scope"}
    exits = [op for op in nested if op.kind == "break" and op.attr not in own_labels]
    others = {op.attr for op in nested if op.kind == "set" and not _counts(op, loop)}
    inner = {slot: Slot(slot.type) for slot in starts if slot not in others}
    if not inner or not 0 < len(exits) <= _MAX_EXITS:
        return
    for op in nested:
        if op.kind in ("get", "set"):
            op.attr = inner.get(op.attr, op.attr)
    _insert(loop, 0, [Op("set", VOID, (starts[slot],), own) for slot, own in inner.items()])
    for place in (*exits, loop):
        values = [Op("get", own.type, attr=own) for own in inner.values()]
        copies = [
            Op("set", VOID, (value,), slot) for slot, value in zip(inner, values, strict=True)
        ]
        _insert(place, int(place is loop), values + copies)


def _counts(op: Op, loop: Op) -> bool:
    """Whether a `set` adds a constant to its slot, in each pass that gets that far."""
    value = op.args[0]
    if op.block is not loop.blocks[0] or value.kind != "add" or value.args[1].constant is None:
        return False
    return value.args[0].kind == "get" and value.args[0].attr is op.attr


def _insert(anchor: Op, after: int, ops: list[Op]) -> None:
    block = anchor.block
    assert block
    at = block.ops.index(anchor) + after
    block.ops[at:at] = ops
    for op in ops:
        op.block = block
