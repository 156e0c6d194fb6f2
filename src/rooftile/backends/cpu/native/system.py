"""Every call that the native code makes to the operating system, and the processor's own state."""

from __future__ import annotations

import mmap
import signal
import sys
import time

from rooftile.backends.cpu.machine import Machine
from rooftile.backends.cpu.native.layouts import AFFINITY_BYTES

_COMMON = r"""
@thread_key = internal global i64 0
@team_key = internal global i64 0
; The cores for workers, if they are not to take those of the thread that starts them.
@affinity = global [$AFFINITY_BYTES x i8] zeroinitializer, align 8

declare void @_longjmp(ptr, i32) noreturn
declare i32 @_setjmp(ptr) returns_twice
declare i32 @clock_gettime(i32, ptr)
declare void @free(ptr)
declare i32 @madvise(ptr, i64, i32)
declare i32 @posix_memalign(ptr, i64, i64)
declare i32 @pthread_attr_destroy(ptr)
declare i32 @pthread_attr_init(ptr)
declare i32 @pthread_attr_setstacksize(ptr, i64)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_signal(ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_detach(i64)
declare ptr @pthread_getspecific(i64)
declare i32 @pthread_key_create(ptr, ptr)
declare i32 @pthread_kill(i64, i32)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i64 @pthread_self()
declare i32 @pthread_setspecific(i64, ptr)
declare i32 @sched_setaffinity(i32, i64, ptr)
declare i32 @sched_yield()
declare i32 @sigaction(i32, ptr, ptr)
declare i32 @usleep(i32)

; Python calls this once, before any launch. It gives an error number, or 0.
define i32 @set_up() nounwind {
  %failure = call i32 @pthread_key_create(ptr @thread_key, ptr null)
  if icmp ne i32 %failure, 0 {
    ret i32 %failure
  }
  %second_failure = call i32 @pthread_key_create(ptr @team_key, ptr null)
  ret i32 %second_failure
}

; Time, in nanoseconds.

define internal i64 @now() nounwind {
  %now = call i64 @read_clock(i64 $CLOCK)
  ret i64 %now
}

; -1 if there is no such clock.
define internal i64 @read_clock(i64 %clock) nounwind {
  %time = alloca [2 x i64]
  %id = trunc i64 %clock to i32
  %failure = call i32 @clock_gettime(i32 %id, ptr %time)
  if icmp ne i32 %failure, 0 {
    ret i64 -1
  }
  %seconds = load i64, ptr %time
  %second_word = getelementptr i64, ptr %time, i64 1
  %fraction = load i64, ptr %second_word
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %fraction
  ret i64 %now
}

define internal void @sleep_for(i32 %nanoseconds) nounwind {
  %microseconds = udiv i32 %nanoseconds, 1000
  call i32 @usleep(i32 %microseconds)
  ret void
}

define internal void @offer_core() nounwind {
  call i32 @sched_yield()
  ret void
}

; Memory.

; Null if there is no room.
define internal ptr @allocate_pages(i64 %size, i64 %page) nounwind {
  %place = alloca ptr
  %failure = call i32 @posix_memalign(ptr %place, i64 %page, i64 %size)
  if icmp ne i32 %failure, 0 {
    ret ptr null
  }
  %memory = load ptr, ptr %place
  if icmp eq i64 %page, $HUGE_PAGE {
    call i32 @madvise(ptr %memory, i64 %size, i32 $ADVICE)
  }
  ret ptr %memory
}

define internal void @free_pages(ptr %memory) nounwind {
  call void @free(ptr %memory)
  ret void
}

; Threads.

; Gives the new thread, or 0.
define internal i64 @start_thread(ptr %function, ptr %argument, i64 %stack_bytes) nounwind {
  %attributes = alloca [16 x i64]
  %place = alloca i64
  call i32 @pthread_attr_init(ptr %attributes)
  call i32 @pthread_attr_setstacksize(ptr %attributes, i64 %stack_bytes)
  %failure = call i32 @pthread_create(ptr %place, ptr %attributes, ptr %function, ptr %argument)
  call i32 @pthread_attr_destroy(ptr %attributes)
  if icmp ne i32 %failure, 0 {
    ret i64 0
  }
  %thread = load i64, ptr %place
  call i32 @pthread_detach(i64 %thread)
  ret i64 %thread
}

define internal i64 @this_thread() nounwind {
  %thread = call i64 @pthread_self()
  ret i64 %thread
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

define internal ptr @thread_value() nounwind {
  %key = load i64, ptr @thread_key
  %value = call ptr @pthread_getspecific(i64 %key)
  ret ptr %value
}

define internal void @set_thread_value(ptr %value) nounwind {
  %key = load i64, ptr @thread_key
  call i32 @pthread_setspecific(i64 %key, ptr %value)
  ret void
}

define internal void @prepare_to_sleep(ptr %seat) nounwind {
  call i32 @pthread_mutex_init(ptr %seat->mutex, ptr null)
  call i32 @pthread_cond_init(ptr %seat->wakeup, ptr null)
  ret void
}

; Sleeps unless there is mail. It may also end for no reason.
define internal void @sleep_until_woken(ptr %seat) nounwind {
  call i32 @pthread_mutex_lock(ptr %seat->mutex)
  store atomic i64 1, ptr %seat->asleep monotonic, align 8
  fence seq_cst
  %mail = load atomic ptr, ptr %seat->mail monotonic, align 8
  if icmp eq ptr %mail, null {
    call i32 @pthread_cond_wait(ptr %seat->wakeup, ptr %seat->mutex)
  }
  store atomic i64 0, ptr %seat->asleep monotonic, align 8
  call i32 @pthread_mutex_unlock(ptr %seat->mutex)
  ret void
}

define internal void @wake_sleeper(ptr %seat) nounwind {
  call i32 @pthread_mutex_lock(ptr %seat->mutex)
  store atomic i64 0, ptr %seat->asleep monotonic, align 8
  call i32 @pthread_mutex_unlock(ptr %seat->mutex)
  call i32 @pthread_cond_signal(ptr %seat->wakeup)
  ret void
}

; Interrupting a thread.

; Makes `thread` call `handler`, wherever it is, by a signal that the program does not use.
define internal void @interrupt(i64 %thread, ptr %handler) nounwind {
  %sent = call i1 @send_if_free(i64 %thread, ptr %handler, i32 $SIGNAL)
  unless %sent {
    call i1 @send_if_free(i64 %thread, ptr %handler, i32 $SPARE_SIGNAL)
  }
  ret void
}

define internal i1 @send_if_free(i64 %thread, ptr %handler, i32 %signal) nounwind {
  %action = alloca [32 x i64]
  call i32 @sigaction(i32 %signal, ptr null, ptr %action)
  %present = load ptr, ptr %action
  if icmp ne ptr %present, %handler {
    if icmp ne ptr %present, null {
      ret i1 false
    }
    call ptr @memset(ptr %action, i32 0, i64 256)
    store ptr %handler, ptr %action
    %flags = getelementptr i8, ptr %action, i64 $SIGNAL_FLAGS_OFFSET
    store i32 $SIGNAL_FLAGS, ptr %flags
    call i32 @sigaction(i32 %signal, ptr %action, ptr null)
  }
  call i32 @pthread_kill(i64 %thread, i32 %signal)
  ret i1 true
}

; Calls `body(stint)`. False if a handler ended that with `abandon`.
define internal i1 @attempt(ptr %body, ptr %stint) nounwind {
  %jumped = call i32 @_setjmp(ptr %stint->escape) returns_twice
  if icmp ne i32 %jumped, 0 {
    ret i1 false
  }
  call void %body(ptr %stint)
  ret i1 true
}

define internal void @abandon(ptr %stint) nounwind {
  call void @_longjmp(ptr %stint->escape, i32 1)
  unreachable
}
"""

_LINUX = r"""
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
      @syscall(i64 $STATX, i64 -100, ptr @threads_folder, i64 0, i64 4, ptr %status)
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
_MACOS = r"""
define internal i64 @count_threads() nounwind {
  ret i64 0
}

define internal void @adopt_affinity() nounwind {
  ret void
}
"""

# The floating-point mode is the rounding, and what happens to denormal numbers.
_X86 = r"""
define internal i64 @float_mode() nounwind {
  %register = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %register)
  %bits = load i32, ptr %register
  %mode = zext i32 %bits to i64
  ret i64 %mode
}

define internal void @set_float_mode(i64 %mode) nounwind {
  %register = alloca i64
  store i64 %mode, ptr %register
  call void @llvm.x86.sse.ldmxcsr(ptr %register)
  ret void
}
"""
_ARM = r"""
define internal i64 @float_mode() nounwind {
  %mode = call i64 @llvm.aarch64.get.fpcr()
  ret i64 %mode
}

define internal void @set_float_mode(i64 %mode) nounwind {
  call void @llvm.aarch64.set.fpcr(i64 %mode)
  ret void
}
"""
_OTHER_PROCESSOR = r"""
declare i32 @fegetround()
declare i32 @fesetround(i32)

define internal i64 @float_mode() nounwind {
  %rounding = call i32 @fegetround()
  %mode = zext i32 %rounding to i64
  ret i64 %mode
}

define internal void @set_float_mode(i64 %mode) nounwind {
  %rounding = trunc i64 %mode to i32
  call i32 @fesetround(i32 %rounding)
  ret void
}
"""


def text(machine: Machine) -> str:
    processor = _X86 if machine.is_x86 else _ARM if "neon" in machine.features else _OTHER_PROCESSOR
    return _COMMON + (_LINUX if sys.platform == "linux" else _MACOS) + processor


def constants(machine: Machine) -> dict[str, int | str]:
    linux = sys.platform == "linux"
    pause = "@llvm.x86.sse2.pause()" if machine.is_x86 else "@llvm.aarch64.isb(i32 15)"
    return {
        "AFFINITY_BYTES": AFFINITY_BYTES,
        "HUGE_PAGE": 2 << 20,
        "ADVICE": getattr(mmap, "MADV_HUGEPAGE", mmap.MADV_NORMAL),
        # macOS's monotonic clock counts only microseconds.
        "CLOCK": getattr(time, "CLOCK_UPTIME_RAW", time.CLOCK_MONOTONIC),
        "STATX": 332 if machine.is_x86 else 291 if "neon" in machine.features else -1,
        "SIGNAL": int(signal.SIGURG),
        "SPARE_SIGNAL": signal.SIGRTMAX - 5 if linux else int(signal.SIGIO),
        "SIGNAL_FLAGS_OFFSET": 136 if linux else 12,
        # SA_RESTART, and SA_NODEFER since the handler may never return to unblock its signal.
        "SIGNAL_FLAGS": 0x10000000 | 0x40000000 if linux else 0x2 | 0x10,
        "PAUSE": f"call void {pause}" if machine.is_x86 or "neon" in machine.features else "",
    }
