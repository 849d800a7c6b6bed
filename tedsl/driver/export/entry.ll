; The part of a library's C interface that is the same for every kernel. WORD is the pointer-wide
; integer, LIMIT the most threads that the pool can use, and the other capitals are statuses.

@tedsl.setting = internal global i32 0       ; the number of threads; 0 until it is first needed
@tedsl.variable = private constant [18 x i8] c"TEDSL_NUM_THREADS\00"

declare ptr @getenv(ptr)
declare WORD @strtol(ptr, ptr, i32)
declare i32 @sched_getaffinity(i32, WORD, ptr)
declare i32 @posix_memalign(ptr, WORD, WORD)
declare void @free(ptr)

define internal i32 @tedsl.set_threads(i32 %count) #0 {
entry:
  %valid = icmp sgt i32 %count, 0
  br i1 %valid, label %set, label %refuse
set:
  %capped = call i32 @llvm.smin(i32 %count, i32 LIMIT)
  store atomic i32 %capped, ptr @tedsl.setting monotonic, align 4
  ret i32 0
refuse:
  ret i32 BAD_NUMBER
}

; The number last set, else TEDSL_NUM_THREADS, else the CPUs that this process may use.
define internal i32 @tedsl.threads() noinline #0 {
entry:
  %mask = alloca [1024 x i8], align 8
  %setting = load atomic i32, ptr @tedsl.setting monotonic, align 4
  %unset = icmp eq i32 %setting, 0
  br i1 %unset, label %look, label %known
known:
  ret i32 %setting
look:
  %text = call ptr @getenv(ptr @tedsl.variable)
  %absent = icmp eq ptr %text, null
  br i1 %absent, label %ask, label %parse
parse:
  %number = call WORD @strtol(ptr %text, ptr null, i32 10)
  %positive = icmp sgt WORD %number, 0
  br i1 %positive, label %settle, label %ask
ask:
  %error = call i32 @sched_getaffinity(i32 0, WORD 1024, ptr %mask)
  %answered = icmp eq i32 %error, 0
  br i1 %answered, label %count, label %settle
count:
  %at = phi i32 [0, %ask], [%next, %count]
  %sum = phi WORD [0, %ask], [%cpus, %count]
  %place = getelementptr i8, ptr %mask, i32 %at
  %byte = load i8, ptr %place
  %bits = zext i8 %byte to WORD
  %ones = call WORD @llvm.ctpop(WORD %bits)
  %cpus = add WORD %sum, %ones
  %next = add i32 %at, 1
  %more = icmp ult i32 %next, 1024
  br i1 %more, label %count, label %settle
settle:
  %found = phi WORD [%number, %parse], [1, %ask], [%cpus, %count]
  %capped = call WORD @llvm.smin(WORD %found, WORD LIMIT)
  %short = trunc WORD %capped to i16
  %threads = zext i16 %short to i32
  cmpxchg ptr @tedsl.setting, i32 0, i32 %threads monotonic monotonic
  %settled = load atomic i32, ptr @tedsl.setting monotonic, align 4
  ret i32 %settled
}

; Whether any of the first %written of %count spans, each a start and an end, meets a later one.
define internal i1 @tedsl.overlap(ptr %spans, i32 %written, i32 %count) noinline #0 {
entry:
  br label %outer
outer:
  %i = phi i32 [0, %entry], [%i.next, %inner]
  %i.next = add i32 %i, 1
  %pending = icmp ult i32 %i, %written
  br i1 %pending, label %inner, label %apart
inner:
  %j = phi i32 [%i.next, %outer], [%j.next, %compare]
  %more = icmp ult i32 %j, %count
  br i1 %more, label %compare, label %outer
compare:
  %a.place = getelementptr [2 x WORD], ptr %spans, i32 %i
  %b.place = getelementptr [2 x WORD], ptr %spans, i32 %j
  %a = load [2 x WORD], ptr %a.place
  %b = load [2 x WORD], ptr %b.place
  %a.start = extractvalue [2 x WORD] %a, 0
  %a.end = extractvalue [2 x WORD] %a, 1
  %b.start = extractvalue [2 x WORD] %b, 0
  %b.end = extractvalue [2 x WORD] %b, 1
  %start = call WORD @llvm.umax(WORD %a.start, WORD %b.start)
  %end = call WORD @llvm.umin(WORD %a.end, WORD %b.end)
  %j.next = add i32 %j, 1
  %meet = icmp ult WORD %start, %end
  br i1 %meet, label %shared, label %inner
shared:
  ret i1 true
apart:
  ret i1 false
}

; Runs the kernel on %slots, in %given or else in %bytes of its own, whose address goes in %slot.
define internal i32 @tedsl.run(ptr %slots, ptr %slot, ptr %given, WORD %bytes) #0 {
entry:
  store ptr %given, ptr %slot
  %absent = icmp eq ptr %given, null
  %needed = icmp ne WORD %bytes, 0
  %wanting = and i1 %absent, %needed
  br i1 %wanting, label %allocate, label %ready
ready:
  %result = call i32 @tedsl_entry(ptr %slots)
  ret i32 %result
allocate:
  %error = call i32 @posix_memalign(ptr %slot, WORD 64, WORD %bytes)
  %failed = icmp ne i32 %error, 0
  br i1 %failed, label %refuse, label %run
run:
  %own = load ptr, ptr %slot
  %status = call i32 @tedsl_entry(ptr %slots)
  call void @free(ptr %own)
  ret i32 %status
refuse:
  ret i32 NO_MEMORY
}

declare i32 @tedsl_entry(ptr)
