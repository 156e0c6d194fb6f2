"""What slots hold, as a pass moves through a program."""

from __future__ import annotations

from rooftile.ir.nodes import Block, Op, Program, Slot

UNKNOWN = Op("get")  # a slot is set, but to no one value
Contents = dict[Slot, Op | None]  # None: it may not be set yet


def is_visible(value: Op) -> bool:
    """Whether ops that are built now may use `value`."""
    return value is not UNKNOWN and (value.block is None or value.block.open)


class SlotValues:
    def __init__(self, program: Program) -> None:
        self._held: Contents = {}
        self._log: list[tuple[Slot, Op | None]] = []
        self._written: dict[Block, set[Slot]] = {}
        self.only: Contents = {}  # the one value that a slot is ever set to, where there is one

        blocks = [program.body]
        repeated: set[Block | None] = set()
        for block in blocks:
            for op in block.ops:
                blocks += op.blocks
                if op.blocks and (op.kind in ("for", "loop") or block in repeated):
                    repeated.update(op.blocks)
        for block in reversed(blocks):
            written = self._written[block] = set()
            for op in block.ops:
                for inner in op.blocks:
                    written |= self._written[inner]
                if op.kind == "set":
                    written.add(op.attr)
                    value = op.args[0]
                    # An op in a loop has many values, and the slot may hold an earlier one.
                    fixed = value.kind != "for" and value.block not in repeated
                    same = self.only.get(op.attr, value) is value
                    self.only[op.attr] = value if fixed and same else None

    def is_set(self, slot: Slot) -> bool:
        return self._held.get(slot) is not None

    def value(self, slot: Slot) -> Op | None:
        held = self._held.get(slot)
        return held if held is not None and is_visible(held) else None

    def put(self, slot: Slot, value: Op | None) -> None:
        self._log.append((slot, self._held.get(slot)))
        self._held[slot] = value

    def blur(self, block: Block) -> None:
        """Allow for any of the `set` ops in `block` having run."""
        for slot in self._written[block]:
            if self.is_set(slot):
                self.put(slot, UNKNOWN)

    def mark(self) -> int:
        return len(self._log)

    def rewind(self, mark: int) -> Contents:
        """Go back to `mark`, and give what had changed since."""
        changes = {slot: self._held[slot] for slot, _ in self._log[mark:]}
        self._held.update(reversed(self._log[mark:]))
        del self._log[mark:]
        return changes

    def merge(self, paths: list[Contents]) -> None:
        """Go on after whichever of `paths` was taken."""
        for slot in {slot for path in paths for slot in path}:
            values = {path.get(slot, self._held.get(slot)) for path in paths}
            self.put(
                slot, values.pop() if len(values) == 1 else None if None in values else UNKNOWN
            )
