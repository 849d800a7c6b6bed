; A shared library's `tedsl_parallel`. WORD is the pointer-wide integer, and MODE flags for dlopen.
;
; The pool's threads never end, so a library that has started them must stay loaded. Python lends
; its own pool instead, and can then unload the library.

@tedsl.lent = internal global ptr null
@tedsl.pinned = internal global i32 0

declare i32 @dladdr(ptr, ptr)
declare ptr @dlopen(ptr, i32)

define void @USE_POOL(ptr %pool) #0 {
  store ptr %pool, ptr @tedsl.lent
  ret void
}

define i32 @tedsl_parallel(ptr %task, ptr %closure, WORD %begin, WORD %end, WORD %threads) #0 {
entry:
  %info = alloca [4 x ptr]
  %lent = load ptr, ptr @tedsl.lent
  %own = icmp eq ptr %lent, null
  %pinned = load atomic i32, ptr @tedsl.pinned monotonic, align 4
  %loose = icmp eq i32 %pinned, 0
  %several = icmp sgt WORD %threads, 1
  %starts = and i1 %own, %several
  %due = and i1 %starts, %loose
  br i1 %due, label %find, label %run
find:
  store atomic i32 1, ptr @tedsl.pinned monotonic, align 4
  %found = call i32 @dladdr(ptr @tedsl.own_parallel, ptr %info)
  %known = icmp ne i32 %found, 0
  br i1 %known, label %pin, label %run
pin:
  %path = load ptr, ptr %info
  call ptr @dlopen(ptr %path, i32 MODE)
  br label %run
run:
  %pool = select i1 %own, ptr @tedsl.own_parallel, ptr %lent
  %status = call i32 %pool(ptr %task, ptr %closure, WORD %begin, WORD %end, WORD %threads)
  ret i32 %status
}
