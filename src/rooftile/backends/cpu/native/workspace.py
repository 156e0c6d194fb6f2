"""The memory that the threads of one launch share, for a kernel whose atomics update arguments.

Such a kernel has two more functions:

- `i64 prepare(ptr args, i64 threads, ptr workspace, i64 bytes)` gives the bytes that it needs, and
  if there are that many, fills in the workspace's record.
- `void finish(ptr args, ptr workspace)` hands in what the threads have put off, once all are done.

A launch may update an array with plain loads and stores only while no other launch updates it. So
each lists the addresses that it updates, and waits for an exclusive launch that has any of them.
"""

TEXT = r"""
@updating = global ptr null  ; the workspaces of the launches in progress, as a list

; Call before a job's tasks. False if they must not run. Either way, `close_job` follows.
define internal i1 @open_job(ptr %job) nounwind {
  %kernel = load ptr, ptr %job->kernel
  %prepare = load ptr, ptr %kernel->prepare
  store ptr null, ptr %job->borrowed
  if icmp eq ptr %prepare, null {
    ret i1 true
  }
  %args = load ptr, ptr %job->args
  %threads = load i64, ptr %job->threads
  %scratch = call ptr @take_spare()
  if icmp ne ptr %scratch, null {
    loop {
      %workspace = load ptr, ptr %scratch->memory
      %bytes = load i64, ptr %scratch->bytes
      %needed = call i64 %prepare(ptr %args, i64 %threads, ptr %workspace, i64 %bytes)
      if icmp ule i64 %needed, %bytes {
        store ptr %scratch, ptr %job->borrowed
        store ptr %workspace, ptr %job->workspace
        store i64 %threads, ptr %workspace->offered
        %wanted = load i64, ptr %workspace->threads
        store i64 %wanted, ptr %job->threads
        %turn = call i1 @take_turn(ptr %job, ptr %workspace)
        ret i1 %turn
      }
      unless call i1 @grow(ptr %scratch, i64 %needed) {
        break
      }
    }
    call void @return_scratch(ptr %scratch)
  }
  %state = call i32 @PyGILState_Ensure()
  call void @PyErr_SetString(ptr @DeviceError, ptr @no_room)
  call void @keep_error(ptr %job)
  call void @PyGILState_Release(i32 %state)
  ret i1 false
}

define internal void @close_job(ptr %job) nounwind {
  %link = alloca ptr
  %scratch = load ptr, ptr %job->borrowed
  if icmp eq ptr %scratch, null {
    ret void
  }
  %workspace = load ptr, ptr %job->workspace
  %stop = load atomic i32, ptr %job->stop monotonic, align 4
  if icmp eq i32 %stop, 0 {
    %kernel = load ptr, ptr %job->kernel
    %finish = load ptr, ptr %kernel->finish
    %args = load ptr, ptr %job->args
    call void %finish(ptr %args, ptr %workspace)
  }
  %threads = load i64, ptr %workspace->offered
  store i64 %threads, ptr %job->threads
  call void @lock_spares()
  store ptr @updating, ptr %link
  loop {
    %place = load ptr, ptr %link
    %listed = load ptr, ptr %place
    if icmp eq ptr %listed, %workspace {
      %rest = load ptr, ptr %workspace->next
      store ptr %rest, ptr %place
      break
    }
    if icmp eq ptr %listed, null {
      break
    }
    store ptr %listed, ptr %link  ; `next` is the first field
  }
  store atomic i64 0, ptr @spares_locked release, align 8
  call void @return_scratch(ptr %scratch)
  ret void
}

; Lists the workspace, once no exclusive launch stands in its way. False if the job stops first.
define internal i1 @take_turn(ptr %job, ptr %workspace) nounwind {
  %me = call i64 @this_thread()
  store i64 %me, ptr %workspace->caller
  loop {
    call void @lock_spares()
    %rivals = call i64 @rivals(ptr %workspace)
    if icmp slt i64 %rivals, 2 {
      if icmp eq i64 %rivals, 1 {  ; a rival may be waiting for this launch's atomics
        store i64 0, ptr %workspace->exclusive
      }
      %first = load ptr, ptr @updating
      store ptr %first, ptr %workspace->next
      store ptr %workspace, ptr @updating
      store atomic i64 0, ptr @spares_locked release, align 8
      ret i1 true
    }
    store atomic i64 0, ptr @spares_locked release, align 8
    call void @sleep_for(i32 20000)
    %now = call i64 @now()
    call void @poll(ptr %job, i64 %now)
    %stop = load atomic i32, ptr %job->stop monotonic, align 4
    if icmp ne i32 %stop, 0 {
      break
    }
  }
  ret i1 false
}

; 0 if no other launch updates these addresses, 2 if an exclusive one does, and else 1. A launch
; that this thread has left for a signal handler or a print can't be waited for.
define internal i64 @rivals(ptr %ours) nounwind {
  %cursor = alloca ptr
  %found = alloca i64
  store ptr @updating, ptr %cursor
  store i64 0, ptr %found
  loop {
    %before = load ptr, ptr %cursor
    %workspace = load ptr, ptr %before
    store ptr %workspace, ptr %cursor
    if icmp eq ptr %workspace, null {
      break
    }
    if call i1 @meet(ptr %ours, ptr %workspace) {
      %caller = load i64, ptr %workspace->caller
      %me = call i64 @this_thread()
      %exclusive = load i64, ptr %workspace->exclusive
      if icmp ne i64 %caller, %me {
        if icmp ne i64 %exclusive, 0 {
          ret i64 2
        }
      }
      store i64 1, ptr %found
    }
  }
  %rivals = load i64, ptr %found
  ret i64 %rivals
}

; Whether two workspaces' lists of address ranges overlap.
define internal i1 @meet(ptr %one, ptr %other) nounwind {
  %pair = alloca i64
  %rows.at = getelementptr i8, ptr %one, i64 $WORKSPACE_ARRAYS
  %columns.at = getelementptr i8, ptr %other, i64 $WORKSPACE_ARRAYS
  %rows = load i64, ptr %rows.at
  %columns = load i64, ptr %columns.at
  %pairs = mul i64 %rows, %columns
  store i64 0, ptr %pair
  loop {
    %index = load i64, ptr %pair
    if icmp eq i64 %index, %pairs {
      break
    }
    %row = udiv i64 %index, %columns
    %column = urem i64 %index, %columns
    %a.at = getelementptr [2 x i64], ptr %rows.at, i64 %row, i64 1
    %b.at = getelementptr [2 x i64], ptr %columns.at, i64 %column, i64 1
    %a = load <2 x i64>, ptr %a.at, align 8
    %b = load <2 x i64>, ptr %b.at, align 8
    %lows = shufflevector <2 x i64> %a, <2 x i64> %b, <2 x i32> <i32 0, i32 2>
    %highs = shufflevector <2 x i64> %a, <2 x i64> %b, <2 x i32> <i32 3, i32 1>
    %below = icmp ult <2 x i64> %lows, %highs
    %both = bitcast <2 x i1> %below to i2
    if icmp eq i2 %both, -1 {
      ret i1 true
    }
    %following = add i64 %index, 1
    store i64 %following, ptr %pair
  }
  ret i1 false
}
"""
