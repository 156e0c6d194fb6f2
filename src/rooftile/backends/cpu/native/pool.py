"""The worker threads.

The pool serves one job at a time. A caller that finds it taken works alone, and asks again after
each chunk. A job is offered through a mailbox at each seat, and an offer that is still there when
the tasks run out is withdrawn: the caller never waits for a worker to wake. `guests` may take the
first seats from the workers.
"""

# Times are in nanoseconds.
CONSTANTS = {
    "SPIN": 200_000,  # long enough to bridge the Python between a model's launches
    "POLITE": 50_000,  # from here on, a waiting thread offers its core to others
    "STACK_BYTES": 16 << 20,
    "ACCEPTED": "inttoptr (i64 1 to ptr)",  # in a mailbox, while its thread is on the job
}

TEXT = r"""
%Seat = type [$SEAT_BYTES x i8]
@seats = internal global [$MAX_THREADS x %Seat] zeroinitializer, align 128
@workers = global i64 0  ; how many have been started. They sit from seat 1 on.
@taken = global i64 0
@demanded_at = internal global i64 0
@sleep_bans = global i64 0
; The cores for workers, if they are not to take those of the thread that starts them.
@affinity = global [$AFFINITY_BYTES x i8] zeroinitializer, align 8

declare void @llvm.prefetch.p0(ptr, i32, i32, i32)

define internal ptr @seat(i64 %index) nounwind {
  %seat = getelementptr %Seat, ptr @seats, i64 %index
  ret ptr %seat
}

define internal i1 @is_guest(ptr %job, i64 %index) nounwind {
  %guests = load i64, ptr %job->guests
  %guest = icmp sle i64 %index, %guests
  ret i1 %guest
}

define internal ptr @mailbox(ptr %job, i64 %index) nounwind {
  %seat = call ptr @seat(i64 %index)
  %guest = call i1 @is_guest(ptr %job, i64 %index)
  %mailbox = select i1 %guest, ptr %seat->guest_mail, ptr %seat->mail
  ret ptr %mailbox
}

; With 1, keeps the workers that are awake from sleeping, until a call with -1.
define internal void @keep_awake(i64 %change) nounwind {
  atomicrmw add ptr @sleep_bans, i64 %change monotonic
  ret void
}

; Notes that a launch could use help. Gives whether the one before was so recent that workers are
; awake, or would be worth waking.
define internal i1 @note_demand(i64 %now) nounwind {
  %before = load atomic i64, ptr @demanded_at monotonic, align 8
  store atomic i64 %now, ptr @demanded_at monotonic, align 8
  %pause = sub i64 %now, %before
  %recent = icmp slt i64 %pause, $SPIN
  %bans = load atomic i64, ptr @sleep_bans monotonic, align 8
  %kept_awake = icmp sgt i64 %bans, 0
  %lately = or i1 %recent, %kept_awake
  ret i1 %lately
}

; One turn of a wait that began at `since`. Gives how long the wait has lasted.
define internal i64 @relax(i64 %since) nounwind {
  $PAUSE
  %now = call i64 @now()
  %waited = sub i64 %now, %since
  if icmp sgt i64 %waited, $POLITE {
    call void @offer_core()
  }
  ret i64 %waited
}

; Takes the pool and offers the tasks from `begin` on, unless it is taken or cannot help.
define internal i1 @recruit(ptr %job, i64 %begin, i64 %expected) nounwind {
  %next = alloca i64
  %tasks = load i64, ptr %job->tasks
  %threads = load i64, ptr %job->threads
  %left = sub i64 %tasks, %begin
  %wanted = call i64 @llvm.smin.i64(i64 %threads, i64 %left)
  if icmp sle i64 %wanted, 1 {
    ret i1 false
  }
  %was_taken = atomicrmw xchg ptr @taken, i64 1 acquire
  if icmp ne i64 %was_taken, 0 {
    ret i1 false
  }
  %team = call i64 @hire(ptr %job, i64 %wanted)
  store i64 0, ptr %job->guests
  if icmp eq i64 %team, %wanted {  ; OpenMP ends the process if it cannot start a thread
    %available = call i64 @available_guests(ptr %job)
    store i64 %available, ptr %job->guests
  }
  store i64 %team, ptr %job->team
  call void @split(ptr %job, i64 %begin, i64 %expected)
  store i64 %team, ptr %next
  loop {  ; from the last seat down, so that whoever has an offer may wake those after it
    %above = load i64, ptr %next
    %index = sub i64 %above, 1
    if icmp eq i64 %index, 0 {
      break
    }
    %mailbox = call ptr @mailbox(ptr %job, i64 %index)
    store atomic ptr %job, ptr %mailbox release, align 8
    store i64 %index, ptr %next
  }
  if call i1 @is_guest(ptr %job, i64 1) {
    call void @invite_guests(ptr %job)
  }
  call void @wake_children(ptr %job, i64 0)
  ret i1 true
}

; Starts the workers that a team of `wanted` lacks. Gives its size, which is less if that fails.
define internal i64 @hire(ptr %job, i64 %wanted) nounwind {
  loop {
    %workers = load i64, ptr @workers
    %present = add i64 %workers, 1
    if icmp sge i64 %present, %wanted {
      break
    }
    call void @choose_affinity(ptr %job)
    unless call i1 @start_worker(i64 %present) {
      ret i64 %present
    }
  }
  ret i64 %wanted
}

; Withdraws the offers that nobody took, waits for those who took one, and frees the pool.
define internal void @dismiss(ptr %job) nounwind {
  %next = alloca i64
  store i64 1, ptr %next
  %team = load i64, ptr %job->team
  loop {
    %index = load i64, ptr %next
    if icmp sge i64 %index, %team {
      break
    }
    %mailbox = call ptr @mailbox(ptr %job, i64 %index)
    call void @withdraw_or_wait(ptr %job, ptr %mailbox)
    %following = add i64 %index, 1
    store i64 %following, ptr %next
  }
  if call i1 @is_guest(ptr %job, i64 1) {
    call void @release_guests()
  }
  store i64 0, ptr %job->team
  store atomic i64 0, ptr @taken release, align 8
  ret void
}

define internal void @withdraw_or_wait(ptr %job, ptr %mailbox) nounwind {
  %since = load i64, ptr %job->clock
  loop {
    %mail = load atomic ptr, ptr %mailbox acquire, align 8
    if icmp eq ptr %mail, null {
      break
    }
    if icmp eq ptr %mail, %job {
      %swap = cmpxchg ptr %mailbox, ptr %job, ptr null acquire acquire
      if extractvalue {ptr, i1} %swap, 1 {
        break
      }
    }
    %waited = call i64 @relax(i64 %since)
    %now = add i64 %since, %waited
    store i64 %now, ptr %job->clock
    if icmp sgt i64 %waited, $DOZE {
      call void @sleep_for(i32 50000)
      call void @poll(ptr %job, i64 %now)
    }
  }
  ret void
}

; Waking costs a system call, so the seats form a binary tree, and each thread wakes two.
define internal void @wake_children(ptr %job, i64 %me) nounwind {
  %twice = shl i64 %me, 1
  %left = add i64 %twice, 1
  %right = add i64 %twice, 2
  %team = load i64, ptr %job->team
  if icmp slt i64 %left, %team {
    fence seq_cst  ; either we see that a worker is asleep, or it sees its mail
    call void @wake(ptr %job, i64 %left)
    if icmp slt i64 %right, %team {
      call void @wake(ptr %job, i64 %right)
    }
  }
  ret void
}

define internal void @wake(ptr %job, i64 %index) nounwind {
  unless call i1 @is_guest(ptr %job, i64 %index) {
    %seat = call ptr @seat(i64 %index)
    %asleep = load atomic i64, ptr %seat->asleep monotonic, align 8
    if icmp ne i64 %asleep, 0 {
      call void @wake_sleeper(ptr %seat)
    }
  }
  ret void
}

define internal void @interrupt_workers(ptr %job) nounwind {
  %next = alloca i64
  store i64 1, ptr %next
  %team = load i64, ptr %job->team
  loop {
    %index = load i64, ptr %next
    %following = add i64 %index, 1
    store i64 %following, ptr %next
    if icmp sge i64 %index, %team {
      break
    }
    %mailbox = call ptr @mailbox(ptr %job, i64 %index)
    %mail = load atomic ptr, ptr %mailbox acquire, align 8
    if icmp eq ptr %mail, $ACCEPTED {
      %seat = call ptr @seat(i64 %index)
      %guest = call i1 @is_guest(ptr %job, i64 %index)
      %place = select i1 %guest, ptr %seat->guest, ptr %seat->thread
      %thread = load i64, ptr %place
      call void @interrupt(i64 %thread, ptr @on_interrupt)
    }
  }
  ret void
}

define internal i1 @start_worker(i64 %index) nounwind {
  %seat = call ptr @seat(i64 %index)
  call ptr @memset(ptr %seat, i32 0, i64 $SEAT_BYTES)  ; a fork leaves the parent's state here
  call void @prepare_to_sleep(ptr %seat)
  %argument = inttoptr i64 %index to ptr
  %thread = call i64 @start_thread(ptr @serve, ptr %argument, i64 $STACK_BYTES)
  if icmp eq i64 %thread, 0 {
    ret i1 false
  }
  store i64 %thread, ptr %seat->thread
  store i64 %index, ptr @workers
  ret i1 true
}

; A worker's life.
define internal ptr @serve(ptr %argument) nounwind {
  %me = ptrtoint ptr %argument to i64
  %seat = call ptr @seat(i64 %me)
  call void @adopt_affinity()
  loop {
    %job = call ptr @await_mail(ptr %seat)
    if icmp ne ptr %job, null {
      call void @answer(ptr %job, i64 %me, ptr %seat->mail)
    }
  }
  unreachable
}

; Null after a sleep. The worker then spins again: a withdrawn offer means that more are coming.
define internal ptr @await_mail(ptr %seat) nounwind {
  %since = call i64 @now()
  loop {
    %job = load atomic ptr, ptr %seat->mail monotonic, align 8
    if icmp ne ptr %job, null {
      ret ptr %job
    }
    %waited = call i64 @relax(i64 %since)
    if icmp sgt i64 %waited, $SPIN {
      %bans = load atomic i64, ptr @sleep_bans monotonic, align 8
      %inviter = load atomic i64, ptr @inviter monotonic, align 8
      %allowed = icmp sle i64 %bans, 0
      %replaced = icmp ne i64 %inviter, 0
      if or i1 %allowed, %replaced {
        break
      }
    }
  }
  call void @sleep_until_woken(ptr %seat)
  ret ptr null
}

; Helps with the job, unless the offer is withdrawn first. Until then the job may be gone.
define internal void @answer(ptr %job, i64 %me, ptr %mailbox) nounwind {
  %clock = alloca i64
  call void @llvm.prefetch.p0(ptr %job->kernel, i32 0, i32 3, i32 1)
  call void @llvm.prefetch.p0(ptr %job->float_mode, i32 0, i32 3, i32 1)
  %swap = cmpxchg ptr %mailbox, ptr %job, ptr $ACCEPTED acq_rel monotonic
  unless extractvalue {ptr, i1} %swap, 1 {
    ret void
  }
  $SEE_NEW_CODE
  %args = load ptr, ptr %job->args
  call void @llvm.prefetch.p0(ptr %args, i32 0, i32 3, i32 1)
  call void @wake_children(ptr %job, i64 %me)
  %seat = call ptr @seat(i64 %me)
  %scratch = getelementptr i8, ptr %seat->scratch, i64 0
  %kernel = load ptr, ptr %job->kernel
  if call i1 @reserve(ptr %scratch, ptr %kernel) {
    %mode = load i64, ptr %job->float_mode
    call void @set_float_mode(i64 %mode)
    %memory = load ptr, ptr %scratch->memory
    %now = call i64 @now()
    store i64 %now, ptr %clock
    call void @work(ptr %job, i64 %me, ptr %memory, ptr %clock)
  }
  store atomic ptr null, ptr %mailbox release, align 8
  ret void
}
"""
