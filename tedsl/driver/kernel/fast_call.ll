; The part of a fast call that is the same for every kernel. It uses only CPython's stable ABI.
; WORD is the pointer-wide integer. The other capitals are filled in by fast_call.py.

; Py_buffer: data, object, bytes, item size, read-only, rank, format, shape, and three more.
%view = type { ptr, ptr, WORD, WORD, i32, i32, ptr, ptr, ptr, ptr, ptr }

declare i32 @PyObject_GetBuffer(ptr, ptr, i32)
declare void @PyBuffer_Release(ptr)
declare ptr @PyObject_Type(ptr)
declare ptr @PyObject_GetAttr(ptr, ptr)
declare ptr @PyObject_CallObject(ptr, ptr)
declare ptr @PyTuple_New(WORD)
declare WORD @PyTuple_Size(ptr)
declare ptr @PyTuple_GetItem(ptr, WORD)
declare i32 @PyTuple_SetItem(ptr, WORD, ptr)
declare ptr @PyLong_FromLongLong(i64)
declare i64 @PyLong_AsLongLong(ptr)
declare double @PyFloat_AsDouble(ptr)
declare ptr @PyErr_Occurred()
declare i32 @PyErr_ExceptionMatches(ptr)
declare void @PyErr_Clear()
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)

; Calls a function with a tuple, whose reference it takes, and puts the result's memory in a view.
; The view then holds the only reference. The tuple is null if it could not be made.
define internal i1 @view_of_result(ptr %function, ptr %arguments, ptr %view) #0 {
entry:
  %error = call ptr @PyErr_Occurred()
  %sound = icmp eq ptr %error, null
  br i1 %sound, label %call, label %done
call:
  %result = call ptr @PyObject_CallObject(ptr %function, ptr %arguments)
  %made = icmp ne ptr %result, null
  br i1 %made, label %look, label %done
look:
  %status = call i32 @PyObject_GetBuffer(ptr %result, ptr %view, i32 1)
  call void @Py_DecRef(ptr %result)
  %seen = icmp eq i32 %status, 0
  br label %done
done:
  %has = phi i1 [false, %entry], [false, %call], [%seen, %look]
  call void @Py_DecRef(ptr %arguments)
  ret i1 %has
}

; A tuple that takes over these references. If it, or one of them, is null, an error is set.
define internal ptr @tuple(ptr %items, WORD %count) #0 {
entry:
  %tuple = call ptr @PyTuple_New(WORD %count)
  %made = icmp ne ptr %tuple, null
  br label %test
test:
  %at = phi WORD [0, %entry], [%next, %put], [%next, %drop]
  %next = add WORD %at, 1
  %more = icmp ult WORD %at, %count
  br i1 %more, label %take, label %done
take:
  %place = getelementptr ptr, ptr %items, WORD %at
  %item = load ptr, ptr %place
  br i1 %made, label %put, label %drop
put:
  call i32 @PyTuple_SetItem(ptr %tuple, WORD %at, ptr %item)
  br label %test
drop:
  call void @Py_DecRef(ptr %item)
  br label %test
done:
  ret ptr %tuple
}

; What Python calls, with a tuple of arguments and a workspace. `@attempt` returns null to decline.
define ptr @fast_call(ptr %objects, ptr %operands, WORD %count) #0 {
entry:
  %views = alloca [VIEWS x %view]
  %arguments = load ptr, ptr %operands
  %second = getelementptr ptr, ptr %operands, i32 1
  %workspace = load ptr, ptr %second
  br label %clear
clear:
  %i = phi i32 [0, %entry], [%i.next, %clear]
  %owner = getelementptr %view, ptr %views, i32 %i, i32 1
  store ptr null, ptr %owner
  %i.next = add i32 %i, 1
  %i.more = icmp ult i32 %i.next, VIEWS
  br i1 %i.more, label %clear, label %attempt
attempt:
  %result = call ptr @attempt(ptr %objects, ptr %arguments, ptr %workspace, ptr %views)
  br label %release
release:
  %j = phi i32 [0, %attempt], [%j.next, %release]
  %each = getelementptr %view, ptr %views, i32 %j
  call void @PyBuffer_Release(ptr %each)
  %j.next = add i32 %j, 1
  %j.more = icmp ult i32 %j.next, VIEWS
  br i1 %j.more, label %release, label %judge
judge:
  %served = icmp ne ptr %result, null
  br i1 %served, label %done, label %inspect
inspect:
  %error = call ptr @PyErr_Occurred()
  %clean = icmp eq ptr %error, null
  br i1 %clean, label %decline, label %sort
sort:
  %harmless = call ptr @PyTuple_GetItem(ptr %objects, WORD HARMLESS)
  %matches = call i32 @PyErr_ExceptionMatches(ptr %harmless)
  %serious = icmp eq i32 %matches, 0
  br i1 %serious, label %done, label %decline
decline:
  call void @PyErr_Clear()
  %declined = call ptr @PyTuple_GetItem(ptr %objects, WORD DECLINED)
  call void @Py_IncRef(ptr %declined)
  ret ptr %declined
done:
  ret ptr %result
}
