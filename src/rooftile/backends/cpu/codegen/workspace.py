"""The words of a launch's workspace, which `prepare` fills in and the other functions read."""

from __future__ import annotations

from rooftile.backends.cpu.codegen.frame import CONTEXT, TaskFrame
from rooftile.backends.cpu.codegen.text import Reg
from rooftile.backends.cpu.native.layouts import JOB, WORKSPACE
from rooftile.ir.nodes import Buffer, Program

WORKSPACE_PARAMETER = Reg("%workspace", "ptr")

_OF_THE_LAUNCH = (
    "tasks",  # of the kernel's own
    "group_size",  # how many of those are one task to the runtime
    "groups",
    "parts",  # where the groups' parts of totals start, in bytes
    "seats",  # and a word for each thread: the address of its scratch, once it has private copies
)
_OF_A_DESTINATION = (
    "plain",  # whether it is updated with plain stores, given that the launch is exclusive
    "by_group",  # whether each group has a copy of it,
    "by_thread",  # or each thread
    "low",  # the bytes from its element 0 to its lowest address,
    "bytes",  # and from there to its end
    "pitch",  # from one copy to the next
    "copies",  # where the first starts
)


def updated_arrays(program: Program) -> list[Buffer]:
    """The arguments that atomics update. A kernel with any has a workspace."""
    atomics = (op for op in program.body.walk() if op.kind == "atomic" and op.attr[1] != "replace")
    return list(dict.fromkeys(op.attr[0] for op in atomics if op.attr[0].space == "global"))


class Workspace:
    def __init__(self, frame: TaskFrame, address: Reg | None = None) -> None:
        """With no address, it is that of a running launch."""
        self.frame = frame
        self.address = address or frame.word(JOB["workspace"] // 8, "ptr", CONTEXT)
        self._start = WORKSPACE["size"] // 8 + 2 * len(frame.ledger.updated)

    def word(self, name: str, destination: int = 0) -> int:
        if name in WORKSPACE:
            return WORKSPACE[name] // 8
        if name in _OF_THE_LAUNCH:
            return self._start + _OF_THE_LAUNCH.index(name)
        first = self._start + len(_OF_THE_LAUNCH) + destination * len(_OF_A_DESTINATION)
        return first + _OF_A_DESTINATION.index(name)

    @property
    def header_bytes(self) -> int:
        return 8 * self.word(_OF_A_DESTINATION[0], len(self.frame.ledger.destinations))

    def read(self, name: str, destination: int = 0) -> Reg:
        return self.frame.word(self.word(name, destination), "i64", self.address)

    def area(self, name: str, destination: int = 0) -> Reg:
        return self.frame.code.offset(self.address, self.read(name, destination))

    def allows(self, name: str, destination: int) -> Reg:
        """A destination's flag, which holds only while no other launch updates the same arrays."""
        code, flags = self.frame.code, (self.read(name, destination), self.read("exclusive"))
        return code.compare("ne", code.binary("and", *flags), 0)
