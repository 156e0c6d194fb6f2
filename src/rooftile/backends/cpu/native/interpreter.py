"""Finds the launch list that applies to a call, and runs its steps. See `runtime/lists`."""

CONSTANTS = {"NEXT": 0, "FAILED": 1, "RETURNED": 2}

TEXT = r"""
@ndarray = external global i8
@Array = external global i8
@DeviceView = external global i8
@address_name = external global i8
@NoneType = external global i8
@None = external global i8
@Exception = external global i8
@PyDict_Type = external global i8
@PyFloat_Type = external global i8
@PyLong_Type = external global i8
@PyTuple_Type = external global i8
@PyUnicode_Type = external global i8

; A PyMethodDef, whose flags are METH_FASTCALL.
@method = global {ptr, ptr, i32, ptr} {ptr @name, ptr @replay, i32 128, ptr null}

@name = private constant [7 x i8] c"replay\00"

declare void @Py_DecRef(ptr)
declare ptr @Py_NewRef(ptr)
declare ptr @PyDict_Copy(ptr)
declare i32 @PyDict_Next(ptr, ptr, ptr, ptr)
declare i64 @PyDict_Size(ptr)
declare void @PyErr_Clear()
declare i32 @PyErr_ExceptionMatches(ptr)
declare ptr @PyErr_NoMemory()
declare ptr @PyErr_Occurred()
declare double @PyFloat_AsDouble(ptr)
declare ptr @PyFloat_FromDouble(double)
declare i64 @PyList_Size(ptr)
declare i64 @PyLong_AsLongLong(ptr)
declare i64 @PyLong_AsLongLongAndOverflow(ptr, ptr)
declare i64 @PyLong_AsUnsignedLongLong(ptr)
declare ptr @PyLong_FromLongLong(i64)
declare void @PyMem_Free(ptr)
declare ptr @PyMem_Malloc(i64)
declare ptr @PyNumber_Index(ptr)
declare ptr @PyObject_CallNoArgs(ptr)
declare ptr @PyObject_CallObject(ptr, ptr)
declare ptr @PyObject_CallOneArg(ptr, ptr)
declare ptr @PyObject_GetAttr(ptr, ptr)
declare i32 @PyObject_IsTrue(ptr)
declare ptr @PySequence_GetItem(ptr, i64)
declare ptr @PyTuple_New(i64)
declare ptr @memcpy(ptr, ptr, i64)
declare ptr @memset(ptr, i32, i64)
declare {i64, i1} @llvm.sadd.with.overflow.i64(i64, i64)
declare {i64, i1} @llvm.smul.with.overflow.i64(i64, i64)

; The METH_FASTCALL function `replay(*arguments)`. It gives the shelf's `miss` if no list applies.
define internal ptr @replay(ptr %shelf, ptr %arguments, i64 %count) nounwind {
  %replay = alloca [$REPLAY_BYTES x i8], align 8
  call ptr @memset(ptr %replay, i32 0, i64 $REPLAY_BYTES)
  %array = load ptr, ptr %shelf->table
  %table = load ptr, ptr %array->data
  %most_words = load i64, ptr %table->words
  %most_slots = load i64, ptr %table->slots
  %words = call ptr @PyMem_Malloc(i64 (shl i64 (add i64 %most_words, %most_slots), 3))
  if icmp eq ptr %words, null {
    ret ptr (call ptr @PyErr_NoMemory())
  }
  call ptr @memset(ptr %words[%most_words], i32 0, i64 (shl i64 %most_slots, 3))
  store ptr %words, ptr %replay->words
  store ptr %words[%most_words], ptr %replay->slots
  store i64 %most_words, ptr %replay->word_end
  store i64 %most_slots, ptr %replay->slot_end
  store ptr (load ptr, ptr %shelf->handling_of), ptr %replay->handling_of
  store ptr (load ptr, ptr %shelf->array_words), ptr %replay->array_words
  if call i1 @describe_all(ptr %replay, ptr %arguments, i64 %count) {
    call void @search(ptr %replay, ptr %shelf, ptr %table)
  }
  %result = load ptr, ptr %replay->result
  unless or i1 (icmp ne ptr %result, null), (load i1, ptr %replay->committed) {
    if call i1 @forgive() {
      store ptr (call ptr @Py_NewRef(ptr (load ptr, ptr %shelf->miss))), ptr %replay->result
    }
  }
  call void @empty_slots(ptr %replay, i64 0, i64 (load i64, ptr %replay->filled))
  call void @PyMem_Free(ptr %words)
  ret ptr (load ptr, ptr %replay->result)
}

define internal i1 @all_is_well() nounwind {
  ret i1 (icmp eq ptr (call ptr @PyErr_Occurred()), null)
}

; Drops an exception that the Python path will meet for itself. False for one such as Ctrl-C's.
define internal i1 @forgive() nounwind {
  if call i1 @all_is_well() {
    ret i1 true
  }
  if icmp eq i32 (call i32 @PyErr_ExceptionMatches(ptr @Exception)), 0 {
    ret i1 false
  }
  call void @PyErr_Clear()
  ret i1 true
}

define internal i1 @describe_all(ptr %replay, ptr %arguments, i64 %count) nounwind {
  for %at from 0 to %count {
    unless call i1 @describe(ptr %replay, ptr (load ptr, ptr %arguments[%at]), i64 0) {
      ret i1 false
    }
  }
  store i64 (load i64, ptr %replay->word), ptr %replay->described_words
  store i64 (load i64, ptr %replay->slot), ptr %replay->described_slots
  ret i1 true
}

; Tries the list that served the last call with this hash, and then those that the index gives.
; Threads share the hints with no lock: a wrong one only costs time.
define internal void @search(ptr %replay, ptr %shelf, ptr %table) nounwind {
  %lists = load ptr, ptr %shelf->lists
  %mixed = mul i64 (load i64, ptr %replay->hash), -7046029254386353131
  %index = lshr i64 %mixed, (load i64, ptr %table->shift)
  %hint = sub i64 (load atomic i64, ptr %table->hints[%index] monotonic, align 8), 1
  if icmp ult i64 %hint, (call i64 @PyList_Size(ptr %lists)) {
    if call i1 @settles_at(ptr %replay, ptr %table, ptr %lists, i64 %hint) {
      ret void
    }
  }
  %tuple = load ptr, ptr %shelf->families
  for %at from 0 to (load i64, ptr %tuple->length) {
    %places = call ptr @places_in(ptr %replay, ptr (load ptr, ptr %tuple->items[%at]))
    if icmp eq ptr %places, null {
      ret void
    }
    %found = call i64 @first_to_settle(ptr %replay, ptr %table, ptr %lists, ptr %places, i64 %hint)
    call void @Py_DecRef(ptr %places)
    if icmp sge i64 %found, 0 {
      store atomic i64 (add i64 %found, 1), ptr %table->hints[%index] monotonic, align 8
      ret void
    }
  }
  ret void
}

; A new reference to the places of the family's lists that have this call's key, or to None.
define internal ptr @places_in(ptr %replay, ptr %family) nounwind {
  %count = load i64, ptr %replay->described_words
  if icmp ne i64 %count, (call i64 @PyLong_AsLongLong(ptr (load ptr, ptr %family->words))) {
    ret ptr (call ptr @Py_NewRef(ptr @None))
  }
  %key = call ptr @PyLong_FromLongLong(i64 (call i64 @key_in(ptr %replay, ptr %family, i64 %count)))
  if icmp eq ptr %key, null {
    ret ptr null
  }
  %places = call ptr @PyObject_CallOneArg(ptr (load ptr, ptr %family->places_of), ptr %key)
  call void @Py_DecRef(ptr %key)
  ret ptr %places
}

define internal i64 @key_in(ptr %replay, ptr %family, i64 %count) nounwind {
  %sum = alloca i64
  %words = load ptr, ptr %replay->words
  %weights = getelementptr i8, ptr (load ptr, ptr %family->weights), i64 $BYTES_START
  store i64 0, ptr %sum
  for %at from 0 to %count {
    %term = mul i64 (load i64, ptr %words[%at]), (load i64, ptr %weights[%at])
    store i64 (add i64 (load i64, ptr %sum), %term), ptr %sum
  }
  ret i64 (load i64, ptr %sum)
}

; One of the places in the tuple, but for the one that has been tried. Otherwise -1.
define internal i64 @first_to_settle(ptr %replay, ptr %table, ptr %lists, ptr %tuple, \
    i64 %tried) nounwind {
  if icmp eq ptr %tuple, @None {
    ret i64 -1
  }
  for %at from 0 to (load i64, ptr %tuple->length) {
    %place = call i64 @PyLong_AsLongLong(ptr (load ptr, ptr %tuple->items[%at]))
    if icmp ne i64 %place, %tried {
      if call i1 @settles_at(ptr %replay, ptr %table, ptr %lists, i64 %place) {
        ret i64 %place
      }
    }
  }
  ret i64 -1
}

; It holds on to the list, which another may displace while it runs.
define internal i1 @settles_at(ptr %replay, ptr %table, ptr %lists, i64 %place) nounwind {
  %tuple = call ptr @PySequence_GetItem(ptr %lists, i64 %place)
  %settled = call i1 @settles(ptr %replay, ptr %table, ptr (load ptr, ptr %tuple->items))
  call void @Py_DecRef(ptr %tuple)
  ret i1 %settled
}

; Runs a list if it applies. False if the next one should be tried.
define internal i1 @settles(ptr %replay, ptr %table, ptr %tuple) nounwind {
  %cursor = alloca ptr
  %bytes = load ptr, ptr %tuple->items
  %list = getelementptr i8, ptr %bytes, i64 $BYTES_START
  %given = load i64, ptr %replay->described_words
  %count = load i64, ptr %list->words
  if icmp ne i64 %given, (load i64, ptr %list->described_words) {
    ret i1 false
  }
  %more_slots = icmp sgt i64 (load i64, ptr %list->slots), (load i64, ptr %table->slots)
  if or i1 %more_slots, (icmp sgt i64 %count, (load i64, ptr %table->words)) {  ; added meanwhile
    ret i1 false
  }
  store ptr %list->bounds, ptr %replay->least
  store ptr %list->bounds[%count], ptr %replay->greatest
  unless call i1 @within_bounds(ptr %replay, i64 0, i64 %given) {
    ret i1 false
  }
  %words = load ptr, ptr %replay->words
  %values = getelementptr i64, ptr %list->bounds, i64 (shl i64 %count, 1)
  call ptr @memcpy(ptr %words[%given], ptr %values[%given], \
      i64 (shl i64 (sub i64 %count, %given), 3))
  store ptr %tuple->items, ptr %replay->constants
  store ptr %values[%count], ptr %cursor
  loop {
    %step = load ptr, ptr %cursor
    %outcome = call i64 @run_step(ptr %replay, ptr %step)
    if icmp eq i64 %outcome, $RETURNED {
      ret i1 true
    }
    if icmp eq i64 %outcome, $FAILED {
      break
    }
    store ptr %step[(load i64, ptr %step->length)], ptr %cursor
  }
  if load i1, ptr %replay->committed {  ; a step has raised
    ret i1 true
  }
  unless call i1 @forgive() {
    ret i1 true
  }
  %own = load i64, ptr %replay->described_slots
  call void @empty_slots(ptr %replay, i64 %own, i64 (load i64, ptr %replay->filled))
  ret i1 false
}

define internal i1 @within_bounds(ptr %replay, i64 %first, i64 %end) nounwind {
  %words = load ptr, ptr %replay->words
  %least = load ptr, ptr %replay->least
  %greatest = load ptr, ptr %replay->greatest
  for %at from %first to %end {
    %word = load i64, ptr %words[%at]
    %low = load i64, ptr %least[%at]
    if icmp ugt i64 (sub i64 %word, %low), (sub i64 (load i64, ptr %greatest[%at]), %low) {
      ret i1 false
    }
  }
  ret i1 true
}

; The slot takes over a reference to the object. False if there is none, since a call has raised.
define internal i1 @fill(ptr %replay, i64 %slot, ptr %object) nounwind {
  %slots = load ptr, ptr %replay->slots
  store ptr %object, ptr %slots[%slot]
  if icmp sge i64 %slot, (load i64, ptr %replay->filled) {
    store i64 (add i64 %slot, 1), ptr %replay->filled
  }
  ret i1 (icmp ne ptr %object, null)
}

define internal void @empty_slots(ptr %replay, i64 %first, i64 %end) nounwind {
  %slots = load ptr, ptr %replay->slots
  for %at from %first to %end {
    %object = load ptr, ptr %slots[%at]
    store ptr null, ptr %slots[%at]
    call void @Py_DecRef(ptr %object)
  }
  ret void
}

define internal i64 @run_step(ptr %replay, ptr %step) nounwind {
  %code = load i64, ptr %step->code
  %first = load i64, ptr %step->fields  ; of COMMIT, which has none: the next step's code
  %words = load ptr, ptr %replay->words
  if icmp eq i64 %code, $RETURN {
    store ptr (call ptr @argument(ptr %replay, i64 %first)), ptr %replay->result
    ret i64 $RETURNED
  }
  if icmp eq i64 %code, $COMMIT {
    store i1 true, ptr %replay->committed
    ret i64 $NEXT
  }
  if icmp slt i64 %code, $APART {
    %left = load i64, ptr %words[(load i64, ptr %step->fields[1])]
    %right = load i64, ptr %words[(load i64, ptr %step->fields[2])]
    if call i1 @compute(i64 %code, i64 %left, i64 %right, ptr %words[%first]) {
      if call i1 @within_bounds(ptr %replay, i64 %first, i64 (add i64 %first, 1)) {
        ret i64 $NEXT
      }
    }
    ret i64 $FAILED
  }
  ret i64 (select i1 (call i1 @act(ptr %replay, ptr %step, i64 %code, i64 %first)), i64 $NEXT, \
      i64 $FAILED)
}

define internal i1 @compute(i64 %code, i64 %left, i64 %right, ptr %target) nounwind {
  if icmp eq i64 %code, $ADD {
    %sum = call {i64, i1} @llvm.sadd.with.overflow.i64(i64 %left, i64 %right)
    store i64 (extractvalue {i64, i1} %sum, 0), ptr %target
    ret i1 (xor i1 (extractvalue {i64, i1} %sum, 1), true)
  }
  if icmp eq i64 %code, $MULTIPLY {
    %product = call {i64, i1} @llvm.smul.with.overflow.i64(i64 %left, i64 %right)
    store i64 (extractvalue {i64, i1} %product, 0), ptr %target
    ret i1 (xor i1 (extractvalue {i64, i1} %product, 1), true)
  }
  if icmp eq i64 %code, $MAXIMUM {
    store i64 (select i1 (icmp sgt i64 %left, %right), i64 %left, i64 %right), ptr %target
    ret i1 true
  }
  if icmp sgt i64 %code, $MAXIMUM {
    store i64 (call i64 @compute_floats(i64 %code, i64 %left, i64 %right)), ptr %target
    ret i1 true
  }
  if icmp sle i64 %right, 0 {
    ret i1 false
  }
  %quotient = sdiv i64 %left, %right
  %rest = sub i64 %left, (mul i64 %quotient, %right)
  %borrow = zext i1 (icmp slt i64 %rest, 0) to i64
  %modulo = add i64 %rest, (mul i64 %borrow, %right)
  store i64 (select i1 (icmp eq i64 %code, $MODULO), i64 %modulo, \
      i64 (sub i64 %quotient, %borrow)), ptr %target
  ret i1 true
}

define internal i64 @compute_floats(i64 %code, i64 %left, i64 %right) nounwind {
  %x = bitcast i64 %left to double
  %y = bitcast i64 %right to double
  if icmp eq i64 %code, $FLOAT_ADD {
    ret i64 (bitcast double (fadd double %x, %y) to i64)
  }
  if icmp eq i64 %code, $FLOAT_SUBTRACT {
    ret i64 (bitcast double (fsub double %x, %y) to i64)
  }
  if icmp eq i64 %code, $FLOAT_MULTIPLY {
    ret i64 (bitcast double (fmul double %x, %y) to i64)
  }
  if icmp eq i64 %code, $FLOAT_DIVIDE {
    ret i64 (bitcast double (fdiv double %x, %y) to i64)
  }
  if icmp eq i64 %code, $FLOAT_LESS {
    ret i64 (zext i1 (fcmp olt double %x, %y) to i64)
  }
  if icmp eq i64 %code, $FLOAT_EQUAL {
    ret i64 (zext i1 (fcmp oeq double %x, %y) to i64)
  }
  if icmp eq i64 %code, $TO_FLOAT {
    ret i64 (bitcast double (sitofp i64 %left to double) to i64)
  }
  %single = fptrunc double %x to float
  if icmp eq i64 %code, $ROUND_TO_F32 {
    ret i64 (bitcast double (fpext float %single to double) to i64)
  }
  ret i64 (zext i32 (bitcast float %single to i32) to i64)
}

; The steps that are not arithmetic. `first` is the first field.
define internal i1 @act(ptr %replay, ptr %step, i64 %code, i64 %first) nounwind {
  %words = load ptr, ptr %replay->words
  %slots = load ptr, ptr %replay->slots
  if icmp eq i64 %code, $LAUNCH {
    %launch = inttoptr i64 %first to ptr
    ret i1 (call i1 %launch(ptr %step, ptr %words, ptr %slots))
  }
  if or i1 (icmp eq i64 %code, $CALL), (icmp eq i64 %code, $TEST) {
    %result = call ptr @call(ptr %replay, ptr %step, i64 1)
    unless call i1 @fill(ptr %replay, i64 %first, ptr %result) {
      ret i1 false
    }
    if icmp eq i64 %code, $CALL {
      ret i1 true
    }
    ret i1 (icmp sgt i32 (call i32 @PyObject_IsTrue(ptr %result)), 0)
  }
  if icmp eq i64 %code, $TUPLE {
    ret i1 (call i1 @fill(ptr %replay, i64 %first, \
        ptr (call ptr @tuple_from(ptr %replay, ptr %step, i64 1))))
  }
  if icmp eq i64 %code, $NEW_TENSOR {
    ret i1 (call i1 @new_tensor(ptr %replay, ptr %step))
  }
  if icmp eq i64 %code, $DROP {
    call void @empty_slots(ptr %replay, i64 %first, i64 (add i64 %first, 1))
    ret i1 true
  }
  %second = load i64, ptr %step->fields[1]
  if icmp eq i64 %code, $COUNT {
    %countdown = inttoptr i64 %first to ptr
    %left = load atomic i64, ptr %countdown monotonic, align 8
    if icmp sgt i64 %left, 0 {
      store atomic i64 (sub i64 %left, %second), ptr %countdown monotonic, align 8
    }
    ret i1 (icmp sgt i64 %left, 0)
  }
  if icmp eq i64 %code, $ADDRESS {
    %array = load ptr, ptr %slots[%second]
    if icmp eq ptr (load ptr, ptr %array->type), @DeviceView {
      ret i1 (call i1 @find_start(ptr %array, ptr %words[%first]))
    }
    store i64 (load i64, ptr %array->data), ptr %words[%first]
    ret i1 true
  }
  if icmp eq i64 %code, $MATCH {
    %constants = load ptr, ptr %replay->constants
    %object = load ptr, ptr %slots[%first]
    if icmp eq ptr %object, (load ptr, ptr %constants[%second]) {
      ret i1 true
    }
    %fits = load ptr, ptr %constants[(load i64, ptr %step->fields[2])]
    %yes = call i1 @said_yes(ptr (call ptr @PyObject_CallOneArg(ptr %fits, ptr %object)))
    ret i1 (and i1 %yes, (call i1 @all_is_well()))
  }
  if icmp eq i64 %code, $APART {
    %before = icmp sle i64 (load i64, ptr %words[%second]), \
        (load i64, ptr %words[(load i64, ptr %step->fields[2])])
    %after = icmp sle i64 (load i64, ptr %words[(load i64, ptr %step->fields[3])]), \
        (load i64, ptr %words[%first])
    ret i1 (or i1 %before, %after)
  }
  if icmp eq i64 %code, $ASK {
    ret i1 (call i1 @ask(ptr %replay, ptr %step, i64 %first, i1 (icmp ne i64 %second, 0)))
  }
  ret i1 (call i1 @describe_item(ptr %replay, ptr %step, ptr (load ptr, ptr %slots[%first]), \
      i64 %second))
}

define internal i1 @ask(ptr %replay, ptr %step, i64 %word, i1 %is_float) nounwind {
  %words = load ptr, ptr %replay->words
  %object = call ptr @call(ptr %replay, ptr %step, i64 2)
  if icmp eq ptr %object, null {
    ret i1 false
  }
  %gave_float = icmp eq ptr (load ptr, ptr %object->type), @PyFloat_Type
  if %gave_float {
    store double (call double @PyFloat_AsDouble(ptr %object)), ptr %words[%word]
  }
  unless %gave_float {
    store i64 (call i64 @PyLong_AsLongLong(ptr %object)), ptr %words[%word]
  }
  call void @Py_DecRef(ptr %object)
  %sound = and i1 (icmp eq i1 %gave_float, %is_float), (call i1 @all_is_well())
  ret i1 (and i1 %sound, (call i1 @within_bounds(ptr %replay, i64 %word, i64 (add i64 %word, 1))))
}

define internal i1 @describe_item(ptr %replay, ptr %step, ptr %tuple, i64 %index) nounwind {
  %first = load i64, ptr %step->fields[2]
  %end = load i64, ptr %step->fields[3]
  store i64 %first, ptr %replay->word
  store i64 %end, ptr %replay->word_end
  store i64 (load i64, ptr %step->fields[4]), ptr %replay->slot
  store i64 (load i64, ptr %step->fields[5]), ptr %replay->slot_end
  unless call i1 @describe(ptr %replay, ptr (load ptr, ptr %tuple->items[%index]), i64 0) {
    ret i1 false
  }
  %whole = icmp eq i64 (load i64, ptr %replay->word), %end
  ret i1 (and i1 %whole, (call i1 @within_bounds(ptr %replay, i64 %first, i64 %end)))
}

; A new reference to an argument of a step.
define internal ptr @argument(ptr %replay, i64 %field) nounwind {
  %index = lshr i64 %field, 2
  %source = and i64 %field, 3
  if icmp slt i64 %source, $INT_ARGUMENT {
    %is_slot = icmp eq i64 %source, $SLOT_ARGUMENT
    %objects = load ptr, ptr (select i1 %is_slot, ptr %replay->slots, ptr %replay->constants)
    ret ptr (call ptr @Py_NewRef(ptr (load ptr, ptr %objects[%index])))
  }
  %words = load ptr, ptr %replay->words
  if icmp eq i64 %source, $INT_ARGUMENT {
    ret ptr (call ptr @PyLong_FromLongLong(i64 (load i64, ptr %words[%index])))
  }
  ret ptr (call ptr @PyFloat_FromDouble(double (load double, ptr %words[%index])))
}

; Of the step's arguments from this field on.
define internal ptr @tuple_from(ptr %replay, ptr %step, i64 %first) nounwind {
  %count = sub i64 (load i64, ptr %step->length), (add i64 %first, 2)
  %tuple = call ptr @PyTuple_New(i64 %count)
  for %at from 0 to (select i1 (icmp eq ptr %tuple, null), i64 0, i64 %count) {
    %item = call ptr @argument(ptr %replay, \
        i64 (load i64, ptr %step->fields[(add i64 %first, %at)]))
    if icmp eq ptr %item, null {
      call void @Py_DecRef(ptr %tuple)
      ret ptr null
    }
    store ptr %item, ptr %tuple->items[%at]
  }
  ret ptr %tuple
}

; Calls the function in this field, on those after it.
define internal ptr @call(ptr %replay, ptr %step, i64 %field) nounwind {
  %arguments = call ptr @tuple_from(ptr %replay, ptr %step, i64 (add i64 %field, 1))
  if icmp eq ptr %arguments, null {
    ret ptr null
  }
  %function = call ptr @argument(ptr %replay, i64 (load i64, ptr %step->fields[%field]))
  %result = call ptr @PyObject_CallObject(ptr %function, ptr %arguments)
  call void @Py_DecRef(ptr %function)
  call void @Py_DecRef(ptr %arguments)
  ret ptr %result
}
"""
