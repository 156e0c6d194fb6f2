"""Linux. Only here are workers placed on cores, and OpenMP's threads looked for."""

from rooftile.backends.cpu.native.system import posix

CONSTANTS = {
    "DOZE": 2_000_000,
    "CLOCK": 1,  # CLOCK_MONOTONIC
    "ADVICE": 14,  # MADV_HUGEPAGE
    "SIGNAL": 23,  # SIGURG
    "SPARE_SIGNAL": 59,  # SIGRTMAX - 5
    "SIGNAL_FLAGS_OFFSET": 136,
    # SA_RESTART, and SA_NODEFER since the handler may never return to unblock its signal.
    "SIGNAL_FLAGS": 0x10000000 | 0x40000000,
}

_OWN = r"""
@team_key = internal global i64 0

declare i32 @sched_setaffinity(i32, i64, ptr)

define i32 @set_up() nounwind {
  %failure = call i32 @pthread_key_create(ptr @thread_key, ptr null)
  if icmp ne i32 %failure, 0 {
    ret i32 %failure
  }
  %second_failure = call i32 @pthread_key_create(ptr @team_key, ptr null)
  ret i32 %second_failure
}

; What this thread knows of its OpenMP team: see `guests`. It starts at 0.
define internal i64 @team_note() nounwind {
  %key = load i64, ptr @team_key
  %value = call ptr @pthread_getspecific(i64 %key)
  %note = ptrtoint ptr %value to i64
  ret i64 %note
}

define internal void @set_team_note(i64 %note) nounwind {
  %key = load i64, ptr @team_key
  %value = inttoptr i64 %note to ptr
  call i32 @pthread_setspecific(i64 %key, ptr %value)
  ret void
}

define internal void @adopt_affinity() nounwind {
  call i32 @sched_setaffinity(i32 0, i64 $AFFINITY_BYTES, ptr @affinity)  ; fails if it is empty
  ret void
}

@threads_folder = private constant [16 x i8] c"/proc/self/task\00"

declare i64 @syscall(i64, ...)

; The process's threads, or 0. Each is a link to their folder. `stat` has no portable record.
define internal i64 @count_threads() nounwind {
  %status = alloca [32 x i64]
  %failure = call i64 (i64, ...)
      @syscall(i64 $LINUX_STATX, i64 -100, ptr @threads_folder, i64 0, i64 4, ptr %status)
  if icmp ne i64 %failure, 0 {
    ret i64 0
  }
  %field = getelementptr i8, ptr %status, i64 16
  %links = load i32, ptr %field
  %wide = zext i32 %links to i64
  %threads = sub i64 %wide, 2
  ret i64 %threads
}
"""

TEXT = posix.TEXT + _OWN
