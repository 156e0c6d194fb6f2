"""macOS. Its threads can't be placed on cores, and no OpenMP team is looked for."""

from rooftile.backends.cpu.native.system import posix

CONSTANTS = {
    "DOZE": 2_000_000,
    "CLOCK": 8,  # CLOCK_UPTIME_RAW, since the monotonic one counts only microseconds
    "ADVICE": 0,  # MADV_NORMAL
    "SIGNAL": 16,  # SIGURG
    "SPARE_SIGNAL": 23,  # SIGIO
    "SIGNAL_FLAGS_OFFSET": 12,
    "SIGNAL_FLAGS": 0x2 | 0x10,  # SA_RESTART and SA_NODEFER, as on Linux
}

_OWN = r"""
define i32 @set_up() nounwind {
  ret i32 (call i32 @pthread_key_create(ptr @thread_key, ptr null))
}

define internal void @adopt_affinity() nounwind {
  ret void
}

define internal i64 @count_threads() nounwind {
  ret i64 0
}

define internal i64 @team_note() nounwind {
  ret i64 0
}

define internal void @set_team_note(i64 %note) nounwind {
  ret void
}
"""

TEXT = posix.TEXT + _OWN
