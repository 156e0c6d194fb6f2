"""The side of a launch that faces Python: arguments in, and an exception or None out."""

TEXT = r"""
@ndarray = external global i8
@thread_count = external global i8
@place_workers = external global i8
@LaunchError = external global i8
@DeviceError = external global i8
@None = external global i8

@main_thread = global i64 0

; A PyMethodDef, whose flags are METH_FASTCALL.
@method = global {ptr, ptr, i32, ptr} {ptr @name, ptr @launch, i32 128, ptr null}

@name = private constant [4 x i8] c"run\00"
@two_ints = private constant [3 x i8] c"LL\00"
@int_and_object = private constant [3 x i8] c"LO\00"
@mismatch = private constant [42 x i8] c"the arguments do not match the parameters\00"
@too_many = private constant [63 x i8]
    c"a launch can have at most 2**62 cubes or units. Split the work\00"
@no_room = private constant [88 x i8]
    c"out of memory for the kernel's shared and local arrays. Free some, or make them smaller\00"

declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)
declare i32 @PyErr_CheckSignals()
declare void @PyErr_Clear()
declare void @PyErr_Fetch(ptr, ptr, ptr)
declare ptr @PyErr_Occurred()
declare void @PyErr_Restore(ptr, ptr, ptr)
declare void @PyErr_SetString(ptr, ptr)
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyEval_SaveThread()
declare double @PyFloat_AsDouble(ptr)
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare i64 @PyLong_AsUnsignedLongLongMask(ptr)
declare ptr @PyNumber_Long(ptr)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare ptr @PyObject_CallNoArgs(ptr)
declare i32 @PyObject_IsTrue(ptr)
declare ptr @PyTuple_GetItem(ptr, i64)
declare i64 @PyTuple_Size(ptr)
declare i32 @PyType_IsSubtype(ptr, ptr)
declare ptr @memset(ptr, i32, i64)

; The METH_FASTCALL function `run(grid, *args)`. The first item of `self` holds the kernel's record.
define internal ptr @launch(ptr %self, ptr %objects, i64 %count) nounwind {
  %job = alloca [$JOB_BYTES x i8], align 16
  call ptr @memset(ptr %job, i32 0, i64 $JOB_BYTES)
  %array = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %kernel = load ptr, ptr %array->data
  %words = load i64, ptr %kernel->words
  %args = alloca i64, i64 %words
  call void @introduce(ptr %job)
  store ptr %kernel, ptr %job->kernel
  store ptr %args, ptr %job->args
  %params = load i64, ptr %kernel->params
  %expected = add i64 %params, 1
  %counted = icmp eq i64 %count, %expected
  br i1 %counted, label %grid, label %miscounted
miscounted:
  call void @PyErr_SetString(ptr @LaunchError, ptr @mismatch)
  br label %failed
grid:
  %extents = load ptr, ptr %objects
  %first = call ptr @read_grid(ptr %job, ptr %extents)
  br label %next
next:
  %word = phi ptr [%first, %grid], [%after, %param]
  %position = phi i64 [0, %grid], [%following, %param]
  %error = call ptr @PyErr_Occurred()
  %fine = icmp eq ptr %error, null
  br i1 %fine, label %more, label %failed
more:
  %done = icmp eq i64 %position, %params
  br i1 %done, label %start, label %param
param:
  %following = add i64 %position, 1
  %place = getelementptr ptr, ptr %objects, i64 %following
  %object = load ptr, ptr %place
  %after = call ptr @read_param(ptr %job, i64 %position, ptr %object, ptr %word)
  br label %next
start:
  %ended = call i1 @start(ptr %job)
  br i1 %ended, label %none, label %failed
none:
  call void @Py_IncRef(ptr @None)
  ret ptr @None
failed:
  ret ptr null
}

; Mixes in a word that the launch's duration may depend on.
define internal void @sign(ptr %job, i64 %word) nounwind {
  %old = load i64, ptr %job->signature
  %sum = add i64 %old, %word
  %new = mul i64 %sum, -7046029254386353131
  store i64 %new, ptr %job->signature
  ret void
}

; Each reader gives the address past the words that it wrote, or sets an exception.
define internal ptr @read_grid(ptr %job, ptr %grid) nounwind {
entry:
  %kernel = load ptr, ptr %job->kernel
  %args = load ptr, ptr %job->args
  %rank = load i64, ptr %kernel->grid_rank
  %length = call i64 @PyTuple_Size(ptr %grid)
  %fits = icmp eq i64 %length, %rank
  br i1 %fits, label %read, label %refuse
read:
  %axis = phi i64 [0, %entry], [%following, %read]
  %size = phi double [1.0, %entry], [%grown, %read]
  %item = call ptr @PyTuple_GetItem(ptr %grid, i64 %axis)
  %extent = call i64 @PyLong_AsUnsignedLongLongMask(ptr %item)
  %word = getelementptr i64, ptr %args, i64 %axis
  store i64 %extent, ptr %word
  call void @sign(ptr %job, i64 %extent)
  %factor = uitofp i64 %extent to double
  %grown = fmul double %size, %factor
  %following = add i64 %axis, 1
  %more = icmp slt i64 %following, %rank
  br i1 %more, label %read, label %check
check:
  %end = getelementptr i64, ptr %args, i64 %rank
  %countable = fcmp ole double %grown, 4611686018427387904.0
  br i1 %countable, label %done, label %refuse
done:
  ret ptr %end
refuse:
  %reason = select i1 %fits, ptr @too_many, ptr @mismatch
  call void @PyErr_SetString(ptr @LaunchError, ptr %reason)
  ret ptr null
}

define internal ptr @read_param(ptr %job, i64 %position, ptr %object, ptr %word) nounwind {
  %kernel = load ptr, ptr %job->kernel
  %place = getelementptr i64, ptr %kernel->kinds, i64 %position
  %kind = load i64, ptr %place
  %after = getelementptr i64, ptr %word, i64 1
  switch i64 %kind, label %array [
    i64 $BOOL, label %bool
    i64 $INT, label %int
    i64 $F32, label %f32
    i64 $F64, label %f64
    i64 $NARROW_FLOAT, label %narrow
  ]
array:
  %end = call ptr @read_array(ptr %job, i64 %kind, ptr %object, ptr %word)
  ret ptr %end
bool:
  %truth = call i32 @PyObject_IsTrue(ptr %object)
  %flag = zext i32 %truth to i64
  store i64 %flag, ptr %word
  call void @sign(ptr %job, i64 %flag)
  ret ptr %after
int:
  %long = call ptr @PyNumber_Long(ptr %object)
  %value = call i64 @take_int(ptr %long)
  store i64 %value, ptr %word
  call void @sign(ptr %job, i64 %value)
  ret ptr %after
f32:
  %wide = call double @PyFloat_AsDouble(ptr %object)
  %single = fptrunc double %wide to float
  store i64 0, ptr %word
  store float %single, ptr %word
  ret ptr %after
f64:
  %double = call double @PyFloat_AsDouble(ptr %object)
  store double %double, ptr %word
  ret ptr %after
narrow:
  %to_bits = load ptr, ptr %kernel->to_bits
  %result = call ptr (ptr, ptr, ...)
      @PyObject_CallFunction(ptr %to_bits, ptr @int_and_object, i64 %position, ptr %object)
  %bits = call i64 @take_int(ptr %result)
  store i64 %bits, ptr %word
  ret ptr %after
}

define internal ptr @read_array(ptr %job, i64 %rank, ptr %array, ptr %word) nounwind {
  %type = load ptr, ptr %array->type
  %subtype = call i32 @PyType_IsSubtype(ptr %type, ptr @ndarray)
  %is_array = icmp ne i32 %subtype, 0
  br i1 %is_array, label %ranked, label %refuse
ranked:
  %short = load i32, ptr %array->ndim
  %ndim = zext i32 %short to i64
  %fits = icmp eq i64 %ndim, %rank
  br i1 %fits, label %address, label %refuse
address:
  %data = load ptr, ptr %array->data
  store ptr %data, ptr %word
  %shape = load ptr, ptr %array->shape
  %strides = load ptr, ptr %array->strides
  br label %next
next:
  %axis = phi i64 [0, %address], [%following, %copy]
  %following = add i64 %axis, 1
  %extent_word = getelementptr i64, ptr %word, i64 %following
  %stride_word = getelementptr i64, ptr %extent_word, i64 %rank
  %more = icmp slt i64 %axis, %rank
  br i1 %more, label %copy, label %done
copy:
  %extent_place = getelementptr i64, ptr %shape, i64 %axis
  %extent = load i64, ptr %extent_place
  store i64 %extent, ptr %extent_word
  call void @sign(ptr %job, i64 %extent)
  %stride_place = getelementptr i64, ptr %strides, i64 %axis
  %stride = load i64, ptr %stride_place
  store i64 %stride, ptr %stride_word
  br label %next
done:
  ret ptr %stride_word
refuse:
  call void @PyErr_SetString(ptr @LaunchError, ptr @mismatch)
  ret ptr null
}

; The value of the int that a call returned, whose reference ends here. 0 if the call raised.
define internal i64 @take_int(ptr %object) nounwind {
  %raised = icmp eq ptr %object, null
  br i1 %raised, label %zero, label %take
take:
  %value = call i64 @PyLong_AsUnsignedLongLongMask(ptr %object)
  call void @Py_DecRef(ptr %object)
  ret i64 %value
zero:
  ret i64 0
}

; Fills in what a job takes from its caller.
define internal void @introduce(ptr %job) nounwind {
  $SEE_NEW_CODE
  store ptr @print, ptr %job->print
  store ptr @fault, ptr %job->fault
  store ptr %job->stop, ptr %job->stop_address
  store i64 (call i64 @float_mode()), ptr %job->float_mode
  %me = call i64 @this_thread()
  store i1 (icmp eq i64 %me, (load i64, ptr @main_thread)), ptr %job->on_main_thread
  ret void
}

; Runs a job whose arguments have been read. False if that set an exception.
define internal i1 @start(ptr %job) nounwind {
  %kernel = load ptr, ptr %job->kernel
  %count_tasks = load ptr, ptr %kernel->tasks
  store i64 (call i64 %count_tasks(ptr (load ptr, ptr %job->args))), ptr %job->tasks
  %setting = call ptr @PyObject_CallNoArgs(ptr @thread_count)
  if icmp eq ptr %setting, null {
    ret i1 false
  }
  store i64 (call i64 @take_int(ptr %setting)), ptr %job->threads
  %scratch = call ptr @borrow_scratch(ptr %kernel)
  if icmp eq ptr %scratch, null {
    call void @PyErr_SetString(ptr @DeviceError, ptr @no_room)
    ret i1 false
  }
  %state = call ptr @PyEval_SaveThread()
  call void @run_job(ptr %job, ptr (load ptr, ptr %scratch->memory))
  call void @PyEval_RestoreThread(ptr %state)
  call void @return_scratch(ptr %scratch)
  ret i1 (call i1 @raise_kept_error(ptr %job))
}

; False if there was one.
define internal i1 @raise_kept_error(ptr %job) nounwind {
  %type = load ptr, ptr %job->error_type
  if icmp ne ptr %type, null {
    %value = load ptr, ptr %job->error_value
    call void @PyErr_Restore(ptr %type, ptr %value, ptr (load ptr, ptr %job->error_traceback))
  }
  ret i1 (icmp eq ptr %type, null)
}

; The functions below run without the GIL, and take it.
define internal void @print(ptr %job, i64 %message, ptr %words) nounwind {
  %kernel = load ptr, ptr %job->kernel
  %handler = load ptr, ptr %kernel->on_print
  call void @report(ptr %job, ptr %handler, i64 %message, ptr %words)
  ret void
}

define internal void @fault(ptr %job, i64 %message, ptr %words) nounwind {
  %kernel = load ptr, ptr %job->kernel
  %handler = load ptr, ptr %kernel->on_fault
  %stopped = atomicrmw xchg ptr %job->stop, i32 1 monotonic
  %first = icmp eq i32 %stopped, 0
  br i1 %first, label %report, label %done
report:
  call void @report(ptr %job, ptr %handler, i64 %message, ptr %words)
  br label %done
done:
  ret void
}

define internal void @check_signals(ptr %job) nounwind {
  %state = call i32 @PyGILState_Ensure()
  call i32 @PyErr_CheckSignals()
  call void @keep_error(ptr %job)
  call void @PyGILState_Release(i32 %state)
  ret void
}

define internal void @choose_affinity(ptr %job) nounwind {
  %state = call i32 @PyGILState_Ensure()
  %result = call ptr @PyObject_CallNoArgs(ptr @place_workers)
  call void @Py_DecRef(ptr %result)
  call void @keep_error(ptr %job)
  call void @PyGILState_Release(i32 %state)
  ret void
}

define internal void @report(ptr %job, ptr %handler, i64 %message, ptr %words) nounwind {
  %stint = call ptr @leave_stint()
  %state = call i32 @PyGILState_Ensure()
  %result = call ptr (ptr, ptr, ...)
      @PyObject_CallFunction(ptr %handler, ptr @two_ints, i64 %message, ptr %words)
  call void @Py_DecRef(ptr %result)
  call void @keep_error(ptr %job)
  call void @PyGILState_Release(i32 %state)
  if icmp ne ptr %stint, null {
    call void @resume_stint(ptr %stint)
  }
  ret void
}

; An exception on any thread stops the job, and the first one is raised by the caller.
define internal void @keep_error(ptr %job) nounwind {
  %error = call ptr @PyErr_Occurred()
  if icmp eq ptr %error, null {
    ret void
  }
  store atomic i32 1, ptr %job->stop monotonic, align 4
  %earlier = atomicrmw xchg ptr %job->has_error, i64 1 monotonic
  if icmp eq i64 %earlier, 0 {
    call void @PyErr_Fetch(ptr %job->error_type, ptr %job->error_value, ptr %job->error_traceback)
  }
  call void @PyErr_Clear()
  ret void
}
"""
