; The part of a library's C interface that is the same for every kernel. WORD is the pointer-wide
; integer, LIMIT the most threads that the pool can use, and the other capitals are statuses.

@tedsl.setting = internal global i32 0       ; the number of threads; 0 until it is first needed
@tedsl.reserved = internal global i32 0      ; the threads that workspaces are sized for, once one is
@tedsl.variable = private constant [18 x i8] c"TEDSL_NUM_THREADS\00"

declare ptr @getenv(ptr)
declare WORD @strtol(ptr, ptr, i32)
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
  %cpus = call WORD @tedsl.cpus()
  br label %settle
settle:
  %found = phi WORD [%number, %parse], [%cpus, %ask]
  %threads = call i32 @tedsl.settle(ptr @tedsl.setting, WORD %found)
  ret i32 %threads
}

; Gives a number of threads to a variable that is still 0. Returns what the variable then holds.
define internal i32 @tedsl.settle(ptr %variable, WORD %count) #0 {
  %capped = call WORD @llvm.smin(WORD %count, WORD LIMIT)
  %short = trunc WORD %capped to i16
  %threads = zext i16 %short to i32
  cmpxchg ptr %variable, i32 0, i32 %threads monotonic monotonic
  %settled = load atomic i32, ptr %variable monotonic, align 4
  ret i32 %settled
}

; The threads that a workspace has scratch for. A call is not told its workspace's size, so this
; never changes once it is given out. It covers every CPU, so that the setting can still be raised.
define internal i32 @tedsl.reserve() noinline #0 {
entry:
  %reserved = load atomic i32, ptr @tedsl.reserved monotonic, align 4
  %unset = icmp eq i32 %reserved, 0
  br i1 %unset, label %choose, label %known
known:
  ret i32 %reserved
choose:
  %setting = call i32 @tedsl.threads()
  %short = trunc i32 %setting to i16
  %wanted = zext i16 %short to WORD
  %cpus = call WORD @tedsl.cpus()
  %most = call WORD @llvm.smax(WORD %wanted, WORD %cpus)
  %threads = call i32 @tedsl.settle(ptr @tedsl.reserved, WORD %most)
  ret i32 %threads
}

; The threads for a call in the caller's workspace, or with none.
define internal i32 @tedsl.threads_in(ptr %workspace) #0 {
  %setting = call i32 @tedsl.threads()
  %reserved = load atomic i32, ptr @tedsl.reserved monotonic, align 4
  %sized = icmp ne i32 %reserved, 0
  %given = icmp ne ptr %workspace, null
  %bounded = and i1 %sized, %given
  %fitting = call i32 @llvm.smin(i32 %setting, i32 %reserved)
  %threads = select i1 %bounded, i32 %fitting, i32 %setting
  ret i32 %threads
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
