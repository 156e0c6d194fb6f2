"""Describes and makes torch's plain tensors, with the functions of `runtime/torch_access.py`."""

TEXT = r"""
define internal i1 @is_among(i64 %word, ptr %words, i64 %count) nounwind {
  for %at from 0 to %count {
    if icmp eq i64 %word, (load i64, ptr %words[%at]) {
      ret i1 true
    }
  }
  ret i1 false
}

; Whether torch has nothing to say about reading and writing this tensor's memory.
define internal i1 @is_plain_tensor(ptr %replay, ptr %object, ptr %torch) nounwind {
  %inner = load ptr, ptr %object->tensor
  %keys = load i64, ptr %inner[(load i64, ptr %torch->keys_at)]
  unless call i1 @is_among(i64 %keys, ptr %torch->plain_keys, i64 4) {
    ret i1 false
  }
  unless load i1, ptr %replay->torch_is_idle {
    for %at from 0 to 4 {
      %question = load ptr, ptr %torch->modes[%at]
      if call i1 @said_yes(ptr (call ptr @PyObject_CallNoArgs(ptr %question))) {
        ret i1 false
      }
    }
    store i1 true, ptr %replay->torch_is_idle
  }
  %is_grad_enabled = load ptr, ptr %torch->is_grad_enabled
  if icmp eq i8 (call i8 %is_grad_enabled()), 0 {
    ret i1 true
  }
  %answer = call ptr @PyObject_GetAttr(ptr %object, ptr (load ptr, ptr %torch->requires_grad))
  ret i1 (xor i1 (call i1 @said_yes(ptr %answer)), true)
}

; If it gives false, it has written nothing: Python then reads the tensor, or refuses it.
define internal i1 @describe_tensor(ptr %replay, ptr %object, ptr %torch) nounwind {
  %tensor = alloca [$TENSOR_BYTES x i8], align 8
  unless call i1 @is_plain_tensor(ptr %replay, ptr %object, ptr %torch) {
    ret i1 false
  }
  %first = load i64, ptr %replay->word
  %read = load ptr, ptr %torch->read
  if icmp eq i32 (call i32 %read(ptr %object, ptr %tensor)), 0 {
    %span = call i64 @write_tensor(ptr %replay, ptr %tensor)
    if icmp sgt i64 %span, 0 {
      if call i1 @has_room(ptr %object, ptr %tensor, i64 %span, ptr %torch) {
        ret i1 (call i1 @put_object(ptr %replay, ptr (call ptr @Py_NewRef(ptr %object))))
      }
    }
  }
  store i64 %first, ptr %replay->word
  ret i1 false
}

; Gives how many elements it spans, or 0 for a tensor that is empty, or does not fit.
define internal i64 @write_tensor(ptr %replay, ptr %tensor) nounwind {
  %span = alloca i64
  %count = alloca i64
  %dense = alloca i1
  %kind = lshr i64 (load i64, ptr %tensor->rank_and_type), 32
  %itemsize = lshr i64 (and i64 %kind, 65280), 11
  %rank = zext i32 (load i32, ptr %tensor->rank_and_type) to i64
  %data = load i64, ptr %tensor->data
  %place = call ptr @claim(ptr %replay, i64 (add i64 (shl i64 %rank, 1), 5))
  unless and i1 (icmp ne i64 %data, 0), (icmp ne ptr %place, null) {
    ret i64 0
  }
  %address = add i64 %data, (load i64, ptr %tensor->byte_offset)
  %shape = load ptr, ptr %tensor->shape
  %strides = load ptr, ptr %tensor->strides
  store i64 0, ptr %place
  store i64 %kind, ptr %place[1]
  %device = load i64, ptr %tensor->device
  %on_a_gpu = or i64 (and i64 %address, 15), (shl i64 (add i64 (lshr i64 %device, 32), 1), 8)
  store i64 (select i1 (icmp eq i32 (trunc i64 %device to i32), $DLPACK_CPU), \
      i64 (and i64 %address, (sub i64 %itemsize, 1)), i64 %on_a_gpu), ptr %place[2]
  store i64 %rank, ptr %place[3]
  store i64 %address, ptr %place[4]
  store i64 1, ptr %span
  store i64 1, ptr %count
  store i1 true, ptr %dense
  for %back from 1 to (add i64 %rank, 1) {  ; with the strides that NumPy gives a dense array
    %axis = sub i64 %rank, %back
    %extent = load i64, ptr %shape[%axis]
    %stride = load i64, ptr %strides[%axis]
    %inner = load i64, ptr %count
    %in_step = or i1 (icmp eq i64 %stride, %inner), (icmp eq i64 %extent, 1)
    store i1 (and i1 (load i1, ptr %dense), %in_step), ptr %dense
    store i64 (add i64 (load i64, ptr %span), (mul i64 %stride, (sub i64 %extent, 1))), ptr %span
    store i64 (mul i64 %inner, %extent), ptr %count
    store i64 %extent, ptr %place[(add i64 %axis, 5)]
    store i64 (mul i64 %inner, %itemsize), ptr %place[(add i64 %axis, (add i64 %rank, 5))]
  }
  for %each from 0 to (select i1 (load i1, ptr %dense), i64 0, i64 %rank) {
    %bytes = mul i64 (load i64, ptr %strides[%each]), %itemsize
    store i64 %bytes, ptr %place[(add i64 %each, (add i64 %rank, 5))]
  }
  call void @hash_array(ptr %replay, ptr %place, i64 %rank)
  ret i64 (select i1 (icmp eq i64 (load i64, ptr %count), 0), i64 0, i64 (load i64, ptr %span))
}

; Whether the storage has all of the tensor's elements.
define internal i1 @has_room(ptr %object, ptr %tensor, i64 %span, ptr %torch) nounwind {
  %start = alloca i64
  %bytes = alloca i64
  %storage_offset = load ptr, ptr %torch->storage_offset
  %storage_size = load ptr, ptr %torch->storage_size
  %failure = call i32 %storage_offset(ptr %object->tensor, ptr %start)
  if icmp ne i32 (or i32 %failure, (call i32 %storage_size(ptr %object->tensor, ptr %bytes))), 0 {
    ret i1 false
  }
  %itemsize = and i64 (lshr i64 (load i64, ptr %tensor->rank_and_type), 43), 31
  %end = mul i64 (add i64 (load i64, ptr %start), %span), %itemsize
  ret i1 (icmp sle i64 %end, (load i64, ptr %bytes))
}

; The step NEW_TENSOR.
define internal i1 @new_tensor(ptr %replay, ptr %step) nounwind {
  %made = alloca ptr
  %stride = alloca i64
  %rank = sub i64 (load i64, ptr %step->length), 8
  %shape = alloca i64, i64 (add i64 (shl i64 %rank, 1), 1)
  %words = load ptr, ptr %replay->words
  store i64 1, ptr %stride
  for %back from 1 to (add i64 %rank, 1) {
    %axis = sub i64 %rank, %back
    %extent = load i64, ptr %words[(load i64, ptr %step->fields[(add i64 %axis, 6)])]
    store i64 %extent, ptr %shape[%axis]
    store i64 (load i64, ptr %stride), ptr %shape[(add i64 %rank, %axis)]
    store i64 (mul i64 (load i64, ptr %stride), %extent), ptr %stride
  }
  %torch = load ptr, ptr %step->fields[2]
  %dtype = trunc i64 (load i64, ptr %step->fields[3]) to i32
  %empty = load ptr, ptr %torch->empty
  %failure = call i32 %empty(i64 %rank, ptr %shape, ptr %shape[%rank], i32 %dtype, \
      i32 (load i32, ptr %step->fields[4]), i32 (load i32, ptr %step->fields[5]), ptr %made)
  if icmp ne i32 %failure, 0 {
    ret i1 false
  }
  %handle = load ptr, ptr %made
  %address = load ptr, ptr %torch->address
  %wrap = load ptr, ptr %torch->wrap
  %delete = load ptr, ptr %torch->delete
  call i32 %address(ptr %handle, ptr %words[(load i64, ptr %step->fields[1])])
  %object = call ptr %wrap(ptr %handle)
  call i32 %delete(ptr %handle)
  ret i1 (call i1 @fill(ptr %replay, i64 (load i64, ptr %step->fields), ptr %object))
}
"""
