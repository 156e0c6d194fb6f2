"""Writes the description of a call's arguments, as `runtime/lists/description.py` lays it down.

Each function gives false if the description does not fit, or if Python has raised.
"""

CONSTANTS = {"DEEPEST": 32, "ARRAY_FLAGS": 0x500}

TEXT = r"""
; A word that lists are told apart by, and so counts in the hash.
define internal i1 @put(ptr %replay, i64 %word) nounwind {
  %sum = add i64 (load i64, ptr %replay->hash), %word
  store i64 (mul i64 %sum, -7046029254386353131), ptr %replay->hash
  ret i1 (call i1 @put_unhashed(ptr %replay, i64 %word))
}

define internal i1 @put_unhashed(ptr %replay, i64 %word) nounwind {
  %at = load i64, ptr %replay->word
  if icmp sge i64 %at, (load i64, ptr %replay->word_end) {
    ret i1 false
  }
  %words = load ptr, ptr %replay->words
  store i64 %word, ptr %words[%at]
  store i64 (add i64 %at, 1), ptr %replay->word
  ret i1 true
}

; The next slot takes over a reference to the object.
define internal i1 @put_object(ptr %replay, ptr %object) nounwind {
  %at = load i64, ptr %replay->slot
  if icmp sge i64 %at, (load i64, ptr %replay->slot_end) {
    call void @Py_DecRef(ptr %object)
    ret i1 false
  }
  store i64 (add i64 %at, 1), ptr %replay->slot
  ret i1 (call i1 @fill(ptr %replay, i64 %at, ptr %object))
}

define internal i1 @describe(ptr %replay, ptr %object, i64 %depth) nounwind {
  %type = load ptr, ptr %object->type
  %fits = call i1 @put(ptr %replay, i64 (ptrtoint ptr %type to i64))
  unless and i1 %fits, (icmp slt i64 %depth, $DEEPEST) {
    ret i1 false
  }
  %common = call i64 @common_form(ptr %type)
  if icmp sge i64 %common, 0 {
    ret i1 (call i1 @describe_as(ptr %replay, ptr %object, i64 %common, ptr null, i64 %depth))
  }
  %tuple = call ptr @PyObject_CallOneArg(ptr (load ptr, ptr %replay->handling_of), ptr %type)
  if or i1 (icmp eq ptr %tuple, null), (icmp eq ptr %tuple, @None) {  ; no list has met this type
    call void @Py_DecRef(ptr %tuple)
    ret i1 false
  }
  %form = call i64 @PyLong_AsLongLong(ptr (load ptr, ptr %tuple->items))
  %helper = load ptr, ptr %tuple->items[1]
  %done = call i1 @describe_as(ptr %replay, ptr %object, i64 %form, ptr %helper, i64 %depth)
  call void @Py_DecRef(ptr %tuple)
  ret i1 %done
}

define internal i64 @common_form(ptr %type) nounwind {
  %a = select i1 (icmp eq ptr %type, @ndarray), i64 $NDARRAY, i64 -1
  %b = select i1 (icmp eq ptr %type, @PyTuple_Type), i64 $TUPLE_FORM, i64 %a
  %c = select i1 (icmp eq ptr %type, @PyLong_Type), i64 $INT_FORM, i64 %b
  %d = select i1 (icmp eq ptr %type, @PyFloat_Type), i64 $FLOAT_FORM, i64 %c
  %e = select i1 (icmp eq ptr %type, @PyDict_Type), i64 $DICT, i64 %d
  %f = select i1 (icmp eq ptr %type, @PyUnicode_Type), i64 $OTHER, i64 %e
  %g = select i1 (icmp eq ptr %type, @Array), i64 $ARRAY, i64 %f
  ret i64 (select i1 (icmp eq ptr %type, @NoneType), i64 $NOTHING, i64 %g)
}

define internal i1 @describe_as(ptr %replay, ptr %object, i64 %form, ptr %helper, \
    i64 %depth) nounwind {
  %deeper = add i64 %depth, 1
  if icmp eq i64 %form, $NOTHING {
    ret i1 true
  }
  if icmp eq i64 %form, $TUPLE_FORM {
    ret i1 (call i1 @describe_items(ptr %replay, ptr %object, i64 %deeper))
  }
  if icmp eq i64 %form, $INT_FORM {
    ret i1 (call i1 @describe_int(ptr %replay, ptr %object))
  }
  if icmp eq i64 %form, $DICT {
    ret i1 (call i1 @describe_dict(ptr %replay, ptr %object, i64 %deeper))
  }
  if icmp eq i64 %form, $FLOAT_FORM {
    %number = call double @PyFloat_AsDouble(ptr %object)
    ret i1 (call i1 @put_unhashed(ptr %replay, i64 (bitcast double %number to i64)))
  }
  if icmp eq i64 %form, $FLAG {
    ret i1 (call i1 @put(ptr %replay, \
        i64 (zext i32 (call i32 @PyObject_IsTrue(ptr %object)) to i64)))
  }
  unless call i1 @put_object(ptr %replay, ptr (call ptr @Py_NewRef(ptr %object))) {
    ret i1 false
  }
  if icmp eq i64 %form, $PARTS {
    %parts = call ptr @PyObject_CallOneArg(ptr %helper, ptr %object)
    if icmp eq ptr %parts, null {
      ret i1 false
    }
    %described = call i1 @describe(ptr %replay, ptr %parts, i64 %deeper)
    call void @Py_DecRef(ptr %parts)
    ret i1 %described
  }
  if icmp eq i64 %form, $NDARRAY {
    ret i1 (call i1 @describe_ndarray(ptr %replay, ptr (call ptr @Py_NewRef(ptr %object))))
  }
  if icmp eq i64 %form, $OTHER {
    %hash = load i64, ptr %replay->hash
    store i64 (add i64 %hash, (ptrtoint ptr %object to i64)), ptr %replay->hash
    ret i1 true
  }
  if icmp eq i64 %form, $ARRAY {
    if call i1 @describe_view(ptr %replay, ptr %object) {
      ret i1 true
    }
    unless call i1 @forgive() {
      ret i1 false
    }
    %known = call ptr @own_ndarray(ptr %replay, ptr %object)
    if icmp ne ptr %known, null {
      ret i1 (call i1 @describe_ndarray(ptr %replay, ptr %known))
    }
  }
  if icmp eq i64 %form, $TENSOR {
    %torch = inttoptr i64 (call i64 @PyLong_AsLongLong(ptr %helper)) to ptr
    if call i1 @describe_tensor(ptr %replay, ptr %object, ptr %torch) {
      ret i1 true
    }
    unless call i1 @forgive() {
      ret i1 false
    }
  }
  ret i1 (call i1 @describe_in_python(ptr %replay, ptr %object))
}

define internal i1 @describe_items(ptr %replay, ptr %tuple, i64 %depth) nounwind {
  %length = load i64, ptr %tuple->length
  unless call i1 @put(ptr %replay, i64 %length) {
    ret i1 false
  }
  for %at from 0 to %length {
    unless call i1 @describe(ptr %replay, ptr (load ptr, ptr %tuple->items[%at]), i64 %depth) {
      ret i1 false
    }
  }
  ret i1 true
}

; From a copy, since Python may run meanwhile, and change the dict.
define internal i1 @describe_dict(ptr %replay, ptr %dict, i64 %depth) nounwind {
  %position = alloca i64
  %key = alloca ptr
  %value = alloca ptr
  %fits = alloca i1
  %length = call i64 @PyDict_Size(ptr %dict)
  store i1 (call i1 @put(ptr %replay, i64 %length)), ptr %fits
  if icmp eq i64 %length, 0 {
    ret i1 (load i1, ptr %fits)
  }
  %copy = call ptr @PyDict_Copy(ptr %dict)
  if icmp eq ptr %copy, null {
    ret i1 false
  }
  store i64 0, ptr %position
  loop {
    %more = icmp ne i32 (call i32 @PyDict_Next(ptr %copy, ptr %position, ptr %key, ptr %value)), 0
    unless and i1 %more, (load i1, ptr %fits) {
      break
    }
    store i1 false, ptr %fits
    if call i1 @describe(ptr %replay, ptr (load ptr, ptr %key), i64 %depth) {
      store i1 (call i1 @describe(ptr %replay, ptr (load ptr, ptr %value), i64 %depth)), ptr %fits
    }
  }
  call void @Py_DecRef(ptr %copy)
  ret i1 (load i1, ptr %fits)
}

define internal i1 @describe_int(ptr %replay, ptr %object) nounwind {
  %overflow = alloca i32
  %value = call i64 @PyLong_AsLongLongAndOverflow(ptr %object, ptr %overflow)
  if icmp eq i32 (load i32, ptr %overflow), 0 {
    call i1 @put_unhashed(ptr %replay, i64 0)
    ret i1 (call i1 @put(ptr %replay, i64 %value))
  }
  %int = call ptr @PyNumber_Index(ptr %object)
  %unsigned = call i64 @PyLong_AsUnsignedLongLong(ptr %int)
  call void @Py_DecRef(ptr %int)
  call i1 @put_unhashed(ptr %replay, i64 1)
  ret i1 (and i1 (call i1 @put(ptr %replay, i64 %unsigned)), (call i1 @all_is_well()))
}

; It takes over a reference to the array.
define internal i1 @describe_ndarray(ptr %replay, ptr %array) nounwind {
  unless call i1 @put_object(ptr %replay, ptr %array) {
    ret i1 false
  }
  %dtype = load ptr, ptr %array->dtype
  %order = and i64 (lshr i64 (load i64, ptr %dtype->characters), 16), 255
  %flags = and i32 (load i32, ptr %array->flags), $ARRAY_FLAGS
  %rank = zext i32 (load i32, ptr %array->ndim) to i64
  %shape = load ptr, ptr %array->shape
  %strides = load ptr, ptr %array->strides
  %place = call ptr @claim(ptr %replay, i64 (add i64 (shl i64 %rank, 1), 5))
  if icmp eq ptr %place, null {
    ret i1 false
  }
  store i64 (load i64, ptr %dtype->scalar_type), ptr %place
  store i64 (or i64 (shl i64 (load i64, ptr %dtype->itemsize), 8), %order), ptr %place[1]
  store i64 (zext i32 %flags to i64), ptr %place[2]
  store i64 %rank, ptr %place[3]
  store i64 (load i64, ptr %array->data), ptr %place[4]
  for %axis from 0 to %rank {
    store i64 (load i64, ptr %shape[%axis]), ptr %place[(add i64 %axis, 5)]
    store i64 (load i64, ptr %strides[%axis]), ptr %place[(add i64 %axis, (add i64 %rank, 5))]
  }
  call void @hash_array(ptr %replay, ptr %place, i64 %rank)
  ret i1 true
}

; Room for this many words, or null.
define internal ptr @claim(ptr %replay, i64 %count) nounwind {
  %at = load i64, ptr %replay->word
  %end = add i64 %at, %count
  if icmp sgt i64 %end, (load i64, ptr %replay->word_end) {
    ret ptr null
  }
  store i64 %end, ptr %replay->word
  %words = load ptr, ptr %replay->words
  ret ptr %words[%at]
}

; Its type and its sizes.
define internal void @hash_array(ptr %replay, ptr %place, i64 %rank) nounwind {
  %kind = add i64 (load i64, ptr %place), (load i64, ptr %place[1])
  store i64 (add i64 (load i64, ptr %replay->hash), %kind), ptr %replay->hash
  for %at from 5 to (add i64 (shl i64 %rank, 1), 5) {
    %sum = add i64 (load i64, ptr %replay->hash), (load i64, ptr %place[%at])
    store i64 (mul i64 %sum, -7046029254386353131), ptr %replay->hash
  }
  ret void
}

; The NumPy array behind an `rt.Array`, whose first words it then writes. Null if that is not all.
define internal ptr @own_ndarray(ptr %replay, ptr %pinned) nounwind {
  %object = load ptr, ptr %pinned->_known
  unless and i1 (icmp ne ptr %object, null), (icmp eq ptr (load ptr, ptr %pinned->_lender), @None) {
    ret ptr null
  }
  if icmp ne ptr (load ptr, ptr %object->type), @ndarray {
    ret ptr null
  }
  call i1 @put(ptr %replay, i64 (load i64, ptr %pinned->_device))
  call i1 @put_unhashed(ptr %replay, i64 0)
  ret ptr (call ptr @Py_NewRef(ptr %object))
}

; False if its memory has no address.
define internal i1 @find_start(ptr %view, ptr %start) nounwind {
  %address = call ptr @PyObject_GetAttr(ptr (load ptr, ptr %view->memory), ptr @address_name)
  if icmp eq ptr %address, null {
    ret i1 false
  }
  %offset = call i64 @PyLong_AsLongLong(ptr (load ptr, ptr %view->offset))
  store i64 (add i64 (call i64 @PyLong_AsLongLong(ptr %address)), %offset), ptr %start
  call void @Py_DecRef(ptr %address)
  ret i1 true
}

; An `rt.Array` in a GPU's own memory. If it gives false, it has written nothing.
define internal i1 @describe_view(ptr %replay, ptr %pinned) nounwind {
  %start = alloca i64
  %view = load ptr, ptr %pinned->_known
  unless and i1 (icmp ne ptr %view, null), (icmp eq ptr (load ptr, ptr %pinned->_lender), @None) {
    ret i1 false
  }
  if icmp ne ptr (load ptr, ptr %view->type), @DeviceView {
    ret i1 false
  }
  unless call i1 @find_start(ptr %view, ptr %start) {
    ret i1 false
  }
  %tuple = load ptr, ptr %view->shape
  %rank = load i64, ptr %tuple->length
  %place = call ptr @claim(ptr %replay, i64 (add i64 (shl i64 %rank, 1), 8))
  if icmp eq ptr %place, null {
    ret i1 false
  }
  %dtype = load ptr, ptr %view->dtype
  %writeable = call i32 @PyObject_IsTrue(ptr (load ptr, ptr %view->writeable))
  store i64 (load i64, ptr %view->device), ptr %place
  store i64 (zext i32 %writeable to i64), ptr %place[1]
  store i64 0, ptr %place[2]
  store i64 (load i64, ptr %dtype->scalar_type), ptr %place[3]
  store i64 (and i64 (call i64 @PyLong_AsLongLong(ptr (load ptr, ptr %view->offset))), 15), \
      ptr %place[4]
  store i64 %rank, ptr %place[5]
  store i64 0, ptr %place[6]
  store i64 (load i64, ptr %start), ptr %place[7]
  call void @write_ints(ptr %place[8], ptr %tuple)
  call void @write_ints(ptr %place[(add i64 %rank, 8)], ptr (load ptr, ptr %view->strides))
  call void @hash_array(ptr %replay, ptr %place[3], i64 %rank)
  ret i1 (call i1 @put_object(ptr %replay, ptr (call ptr @Py_NewRef(ptr %view))))
}

define internal void @write_ints(ptr %place, ptr %tuple) nounwind {
  for %at from 0 to (load i64, ptr %tuple->length) {
    store i64 (call i64 @PyLong_AsLongLong(ptr (load ptr, ptr %tuple->items[%at]))), ptr %place[%at]
  }
  ret void
}

define internal i1 @describe_in_python(ptr %replay, ptr %object) nounwind {
  %tuple = call ptr @PyObject_CallOneArg(ptr (load ptr, ptr %replay->array_words), ptr %object)
  if icmp eq ptr %tuple, null {
    ret i1 false
  }
  %count = sub i64 (load i64, ptr %tuple->length), 1
  %place = call ptr @claim(ptr %replay, i64 %count)
  %fits = icmp ne ptr %place, null
  for %at from 0 to (select i1 %fits, i64 %count, i64 0) {
    %item = load ptr, ptr %tuple->items[(add i64 %at, 1)]
    store i64 (call i64 @PyLong_AsLongLong(ptr %item)), ptr %place[%at]
  }
  %kept = call i1 @put_object(ptr %replay, \
      ptr (call ptr @Py_NewRef(ptr (load ptr, ptr %tuple->items))))
  call void @Py_DecRef(ptr %tuple)
  ret i1 (and i1 (and i1 %fits, %kept), (call i1 @all_is_well()))
}

; Whether a call, whose result's reference ends here, gave anything but False or 0.
define internal i1 @said_yes(ptr %answer) nounwind {
  if icmp eq ptr %answer, null {
    ret i1 true
  }
  %truth = call i32 @PyObject_IsTrue(ptr %answer)
  call void @Py_DecRef(ptr %answer)
  ret i1 (icmp ne i32 %truth, 0)
}
"""
