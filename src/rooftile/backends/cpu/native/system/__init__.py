"""Every call that the native code makes to the operating system, with one module for each.

A system's `TEXT` defines these functions. Times are in nanoseconds.

| Functions | Job |
|---|---|
| `set_up` | Python calls it once, before any launch. It gives an error number, or 0 |
| `now`, `sleep_for`, `offer_core` | time, and waiting |
| `allocate_pages`, `free_pages` | scratch memory |
| `start_thread`, `this_thread`, `adopt_affinity` | threads, whose ids are those of `threading` |
| `thread_value`, `set_thread_value` | one pointer for each thread |
| `prepare_to_sleep`, `sleep_until_woken`, `wake_sleeper` | an idle worker |
| `interrupt`, `attempt`, `abandon` | reaching a thread that is in a kernel: see `stints` |
| `count_threads`, `read_clock`, `team_note`, `set_team_note` | for `guests`, if any count |

Its `CONSTANTS` include `DOZE`, the wait after which a caller sleeps between its looks.
"""

from __future__ import annotations

from collections.abc import Mapping

from rooftile.backends.cpu.machine import Machine
from rooftile.backends.cpu.native.system import linux, macos, processors, windows

_SYSTEMS = {"linux": linux, "macos": macos, "windows": windows}


def text(machine: Machine) -> str:
    system: str = _SYSTEMS[machine.system].TEXT
    return system + (processors.X86 if machine.is_x86 else processors.ARM)


def constants(machine: Machine) -> Mapping[str, object]:
    processor = processors.X86_CONSTANTS if machine.is_x86 else processors.ARM_CONSTANTS
    # Only Windows leaves it to us to save an interrupted thread's registers.
    saving = "xsave" if machine.features & {"xsave", "avx"} else "fxsave"
    registers = {"SAVE": f"{saving}64", "RESTORE": saving.replace("save", "rstor64")}
    return {**_SYSTEMS[machine.system].CONSTANTS, **processor, **registers}
