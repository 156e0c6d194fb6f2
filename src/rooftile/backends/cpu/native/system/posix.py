"""What Linux and macOS have in common. Each gives its own constants."""

TEXT = r"""
@thread_key = internal global i64 0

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
declare i32 @sched_yield()
declare i32 @sigaction(i32, ptr, ptr)
declare i32 @usleep(i32)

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
