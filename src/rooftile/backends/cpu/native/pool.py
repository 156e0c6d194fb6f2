"""The worker threads.

The pool serves one job at a time. A caller that finds it taken works alone, and asks again after
each chunk. A job is offered through each worker's mailbox, and an offer that is still there when
the tasks run out is withdrawn: the caller never waits for a worker to wake.
"""

# Times are in nanoseconds.
CONSTANTS = {
    "SPIN": 200_000,  # long enough to bridge the Python between a model's launches
    "POLITE": 50_000,  # from here on, a waiting thread offers its core to others
    "DOZE": 2_000_000,  # from here on, a waiting caller sleeps between looks
    "STACK_BYTES": 16 << 20,
}

TEXT = r"""
%Seat = type [$SEAT_BYTES x i8]
@seats = internal global [$MAX_THREADS x %Seat] zeroinitializer, align 128
@workers = global i64 0  ; how many have been started. They sit from seat 1 on.
@taken = global i64 0

define internal ptr @seat(i64 %index) nounwind {
  %seat = getelementptr %Seat, ptr @seats, i64 %index
  ret ptr %seat
}

; One turn of a wait that began at `since`. Gives how long the wait has lasted.
define internal i64 @relax(i64 %since) nounwind {
  $PAUSE
  %now = call i64 @now()
  %waited = sub i64 %now, %since
  %long = icmp sgt i64 %waited, $POLITE
  br i1 %long, label %yield, label %done
yield:
  call void @offer_core()
  br label %done
done:
  ret i64 %waited
}

; Takes the pool and offers the tasks from `begin` on, unless it is taken or cannot help.
define internal i1 @recruit(ptr %job, i64 %begin) nounwind {
  %tasks = load i64, ptr %job->tasks
  %threads = load i64, ptr %job->threads
  %left = sub i64 %tasks, %begin
  %wanted = call i64 @llvm.smin.i64(i64 %threads, i64 %left)
  %useful = icmp sgt i64 %wanted, 1
  br i1 %useful, label %claim, label %alone
claim:
  %was_taken = atomicrmw xchg ptr @taken, i64 1 acquire
  %ours = icmp eq i64 %was_taken, 0
  br i1 %ours, label %count, label %alone
count:
  %workers = load i64, ptr @workers
  %present = add i64 %workers, 1
  %short = icmp slt i64 %present, %wanted
  br i1 %short, label %hire, label %deal
hire:
  call void @choose_affinity(ptr %job)
  %hired = call i1 @start_worker(i64 %present)
  br i1 %hired, label %count, label %deal
deal:
  %team = call i64 @llvm.smin.i64(i64 %present, i64 %wanted)
  store i64 %team, ptr %job->team
  call void @split(ptr %job, i64 %begin)
  br label %next
next:  ; from the last seat down, so that whoever has an offer may wake those after it
  %above = phi i64 [%team, %deal], [%index, %offer]
  %index = sub i64 %above, 1
  %more = icmp sgt i64 %index, 0
  br i1 %more, label %offer, label %wake
offer:
  %seat = call ptr @seat(i64 %index)
  store atomic ptr %job, ptr %seat->mail release, align 8
  br label %next
wake:
  call void @wake_children(ptr %job, i64 0)
  ret i1 true
alone:
  ret i1 false
}

; Withdraws the offers that nobody took, waits for those who took one, and frees the pool.
define internal void @dismiss(ptr %job) nounwind {
entry:
  %team = load i64, ptr %job->team
  br label %next
next:
  %before = phi i64 [0, %entry], [%index, %withdraw], [%index, %look]
  %index = add i64 %before, 1
  %more = icmp slt i64 %index, %team
  br i1 %more, label %withdraw, label %done
withdraw:
  %seat = call ptr @seat(i64 %index)
  %swap = cmpxchg ptr %seat->mail, ptr %job, ptr null acquire acquire
  %found = extractvalue {ptr, i1} %swap, 0
  %working = icmp eq ptr %found, inttoptr (i64 1 to ptr)
  br i1 %working, label %begin, label %next
begin:
  %since = call i64 @now()
  br label %wait
wait:
  %waited = call i64 @relax(i64 %since)
  %long = icmp sgt i64 %waited, $DOZE
  br i1 %long, label %doze, label %look
doze:
  call void @sleep_for(i32 50000)
  %now = call i64 @now()
  call void @poll(ptr %job, i64 %now)
  br label %look
look:
  %mail = load atomic ptr, ptr %seat->mail acquire, align 8
  %finished = icmp eq ptr %mail, null
  br i1 %finished, label %next, label %wait
done:
  store atomic i64 0, ptr @taken release, align 8
  ret void
}

; Waking costs a system call, so the seats form a binary tree, and each thread wakes two.
define internal void @wake_children(ptr %job, i64 %me) nounwind {
  fence seq_cst  ; either we see that a worker is asleep, or it sees its mail
  %twice = shl i64 %me, 1
  %left = add i64 %twice, 1
  %right = add i64 %twice, 2
  call void @wake(ptr %job, i64 %left)
  call void @wake(ptr %job, i64 %right)
  ret void
}

define internal void @wake(ptr %job, i64 %index) nounwind {
  %team = load i64, ptr %job->team
  %member = icmp slt i64 %index, %team
  br i1 %member, label %look, label %done
look:
  %seat = call ptr @seat(i64 %index)
  %asleep = load atomic i64, ptr %seat->asleep monotonic, align 8
  %awake = icmp eq i64 %asleep, 0
  br i1 %awake, label %done, label %signal
signal:
  call void @wake_sleeper(ptr %seat)
  br label %done
done:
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
    %seat = call ptr @seat(i64 %index)
    %mail = load atomic ptr, ptr %seat->mail monotonic, align 8
    if icmp eq ptr %mail, inttoptr (i64 1 to ptr) {
      %thread = load i64, ptr %seat->thread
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
  %scratch = getelementptr i8, ptr %seat->scratch, i64 0
  call void @adopt_affinity()
  br label %idle
idle:
  %since = call i64 @now()
  br label %look
look:
  %job = load atomic ptr, ptr %seat->mail monotonic, align 8
  %empty = icmp eq ptr %job, null
  br i1 %empty, label %spin, label %accept
spin:
  %waited = call i64 @relax(i64 %since)
  %tired = icmp sgt i64 %waited, $SPIN
  br i1 %tired, label %lie_down, label %look
lie_down:  ; whatever ends it, spin again: an offer that was withdrawn means that more are coming
  call void @sleep_until_woken(ptr %seat)
  br label %idle
accept:
  %swap = cmpxchg ptr %seat->mail, ptr %job, ptr inttoptr (i64 1 to ptr) acquire monotonic
  %accepted = extractvalue {ptr, i1} %swap, 1
  br i1 %accepted, label %prepare, label %idle
prepare:
  call void @wake_children(ptr %job, i64 %me)
  %kernel = load ptr, ptr %job->kernel
  %able = call i1 @reserve(ptr %scratch, ptr %kernel)
  br i1 %able, label %help, label %finish
help:
  %mode = load i64, ptr %job->float_mode
  call void @set_float_mode(i64 %mode)
  %memory = load ptr, ptr %scratch->memory
  call void @work(ptr %job, i64 %me, ptr %memory)
  br label %finish
finish:
  store atomic ptr null, ptr %seat->mail release, align 8
  br label %idle
}
"""
