; How many threads can run at once on Linux. WORD is the pointer-wide integer.

@tedsl.limit = private constant [23 x i8] c"/sys/fs/cgroup/cpu.max\00"
@tedsl.old_quota = private constant [36 x i8] c"/sys/fs/cgroup/cpu/cpu.cfs_quota_us\00"
@tedsl.old_period = private constant [37 x i8] c"/sys/fs/cgroup/cpu/cpu.cfs_period_us\00"
@tedsl.mode = private constant [3 x i8] c"re\00"
@tedsl.pair = private constant [8 x i8] c"%ld %ld\00"

declare i32 @sched_getaffinity(i32, WORD, ptr)
declare ptr @fopen(ptr, ptr)
declare i32 @fscanf(ptr, ptr, ...)
declare i32 @fclose(ptr)

; Reads up to two numbers from the start of a file, if there is one.
define internal void @tedsl.read(ptr %path, ptr %first, ptr %second) noinline #0 {
entry:
  %file = call ptr @fopen(ptr %path, ptr @tedsl.mode)
  %absent = icmp eq ptr %file, null
  br i1 %absent, label %done, label %read
read:
  call i32 (ptr, ptr, ...) @fscanf(ptr %file, ptr @tedsl.pair, ptr %first, ptr %second)
  call i32 @fclose(ptr %file)
  br label %done
done:
  ret void
}

; The CPUs in the affinity mask, or the container's quota if that is less.
define internal WORD @tedsl.cpus() noinline #0 {
entry:
  %mask = alloca [1024 x i8], align 8
  %quota.place = alloca WORD
  %period.place = alloca WORD
  %unused = alloca WORD
  %error = call i32 @sched_getaffinity(i32 0, WORD 1024, ptr %mask)
  %answered = icmp eq i32 %error, 0
  br i1 %answered, label %count, label %look
count:
  %at = phi i32 [0, %entry], [%next, %count]
  %sum = phi WORD [0, %entry], [%total, %count]
  %place = getelementptr i8, ptr %mask, i32 %at
  %byte = load i8, ptr %place
  %bits = zext i8 %byte to WORD
  %ones = call WORD @llvm.ctpop(WORD %bits)
  %total = add WORD %sum, %ones
  %next = add i32 %at, 1
  %more = icmp ult i32 %next, 1024
  br i1 %more, label %count, label %look
look:
  %cpus = phi WORD [1, %entry], [%total, %count]
  store WORD 0, ptr %quota.place
  store WORD 0, ptr %period.place
  call void @tedsl.read(ptr @tedsl.old_quota, ptr %quota.place, ptr %unused)
  call void @tedsl.read(ptr @tedsl.old_period, ptr %period.place, ptr %unused)
  call void @tedsl.read(ptr @tedsl.limit, ptr %quota.place, ptr %period.place)
  %quota = load WORD, ptr %quota.place
  %period = load WORD, ptr %period.place
  %least = call WORD @llvm.smin(WORD %quota, WORD %period)
  %limited = icmp sgt WORD %least, 0
  br i1 %limited, label %divide, label %free
free:
  ret WORD %cpus
divide:
  ; Rounded up, and in floating point because not every ARMv7 core can divide integers.
  %under = sub WORD %quota, 1
  %a = sitofp WORD %under to double
  %b = sitofp WORD %period to double
  %ratio = fdiv double %a, %b
  %whole = fptosi double %ratio to WORD
  %allowed = add WORD %whole, 1
  %result = call WORD @llvm.smin(WORD %allowed, WORD %cpus)
  ret WORD %result
}
