"""Runs neighbouring launches of a list, with one release of the GIL.

After the function and the count of threads, the step holds for each launch:

- its length in words, its kernel, and the first of the list's words that hold its `args`;
- a hash of the sizes that are fixed, how many others there are, and the word of each;
- for each of its `args` that varies: its place, and two words to add up for it.
"""

TEXT = r"""
define i1 @launch_batch(ptr %batch, ptr %words, ptr %slots) nounwind {
  %job = alloca [$JOB_BYTES x i8], align 16
  %cursor = alloca ptr
  call ptr @memset(ptr %job, i32 0, i64 $JOB_BYTES)
  call void @introduce(ptr %job)
  %scratch = call ptr @take_spare()
  if icmp eq ptr %scratch, null {
    call void @PyErr_SetString(ptr @DeviceError, ptr @no_room)
    ret i1 false
  }
  %end = getelementptr i64, ptr %batch, i64 (load i64, ptr %batch->length)
  %several = icmp ne ptr %batch->launches[(load i64, ptr %batch->launches)], %end
  store ptr %batch->launches, ptr %cursor
  %state = call ptr @PyEval_SaveThread()
  if %several {
    call void @keep_awake(i64 1)
  }
  loop {
    %launch = load ptr, ptr %cursor
    %stopped = icmp ne i32 (load atomic i32, ptr %job->stop monotonic, align 4), 0
    if or i1 %stopped, (icmp eq ptr %launch, %end) {
      break
    }
    %kernel = load ptr, ptr %launch->kernel
    unless call i1 @reserve(ptr %scratch, ptr %kernel) {
      break
    }
    store i64 (load i64, ptr %batch->threads), ptr %job->threads
    call void @take_launch(ptr %job, ptr %launch, ptr %words)
    call void @run_job(ptr %job, ptr (load ptr, ptr %scratch->memory))
    store ptr %launch[(load i64, ptr %launch->length)], ptr %cursor
  }
  if %several {
    call void @keep_awake(i64 -1)
  }
  call void @PyEval_RestoreThread(ptr %state)
  call void @return_scratch(ptr %scratch)
  %fine = call i1 @raise_kept_error(ptr %job)
  if and i1 %fine, (icmp ne ptr (load ptr, ptr %cursor), %end) {
    call void @PyErr_SetString(ptr @DeviceError, ptr @no_room)
    ret i1 false
  }
  ret i1 %fine
}

; Makes it the job's, and fills in those of its arguments that vary.
define internal void @take_launch(ptr %job, ptr %launch, ptr %words) nounwind {
  %kernel = load ptr, ptr %launch->kernel
  %sizes = load i64, ptr %launch->sizes
  %args = getelementptr i64, ptr %words, i64 (load i64, ptr %launch->first_word)
  store ptr %kernel, ptr %job->kernel
  store ptr %args, ptr %job->args
  store i64 (load i64, ptr %launch->signature), ptr %job->signature
  for %size from 0 to %sizes {
    call void @sign(ptr %job, i64 (load i64, ptr %words[(load i64, ptr %launch->rest[%size])]))
  }
  %sums = udiv i64 (sub i64 (load i64, ptr %launch->length), (add i64 %sizes, 5)), 3
  for %at from 0 to %sums {
    %sum = getelementptr i64, ptr %launch->rest, i64 (add i64 %sizes, (mul i64 %at, 3))
    %left = load i64, ptr %words[(load i64, ptr %sum[1])]
    %right = load i64, ptr %words[(load i64, ptr %sum[2])]
    store i64 (add i64 %left, %right), ptr %words[(load i64, ptr %sum)]
  }
  %count_tasks = load ptr, ptr %kernel->tasks
  store i64 (call i64 %count_tasks(ptr %args)), ptr %job->tasks
  ret void
}
"""
