; How many threads can run at once on Linux. WORD is the pointer-wide integer, and FAST the least
; capacity of a performance core.

@tedsl.limit = private constant [23 x i8] c"/sys/fs/cgroup/cpu.max\00"
@tedsl.old_quota = private constant [36 x i8] c"/sys/fs/cgroup/cpu/cpu.cfs_quota_us\00"
@tedsl.old_period = private constant [37 x i8] c"/sys/fs/cgroup/cpu/cpu.cfs_period_us\00"
@tedsl.hybrid = private constant [27 x i8] c"/sys/devices/cpu_core/cpus\00"
@tedsl.capacity = private constant [43 x i8] c"/sys/devices/system/cpu/cpu%d/cpu_capacity\00"
@tedsl.mode = private constant [3 x i8] c"re\00"
@tedsl.pair = private constant [8 x i8] c"%ld %ld\00"

declare i32 @sched_getaffinity(i32, WORD, ptr)
declare ptr @fopen(ptr, ptr)
declare i32 @fscanf(ptr, ptr, ...)
declare i32 @fclose(ptr)
declare i32 @snprintf(ptr, WORD, ptr, ...)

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

; Whether a CPU is a performance core. Intel's are listed as a range, which reads as `first` and `-last`.
define internal i1 @tedsl.is_fast(i32 %cpu) noinline #0 {
entry:
  %path = alloca [64 x i8]
  %first.place = alloca WORD
  %second.place = alloca WORD
  store WORD -1, ptr %first.place
  store WORD 0, ptr %second.place
  call void @tedsl.read(ptr @tedsl.hybrid, ptr %first.place, ptr %second.place)
  %first = load WORD, ptr %first.place
  %listed = icmp sge WORD %first, 0
  br i1 %listed, label %range, label %ask
range:
  %second = load WORD, ptr %second.place
  %last = sub WORD 0, %second
  %short = trunc i32 %cpu to i16
  %own = zext i16 %short to WORD
  %after = icmp sge WORD %own, %first
  %before = icmp sle WORD %own, %last
  %inside = and i1 %after, %before
  ret i1 %inside
ask:
  call i32 (ptr, WORD, ptr, ...) @snprintf(ptr %path, WORD 64, ptr @tedsl.capacity, i32 %cpu)
  call void @tedsl.read(ptr %path, ptr %first.place, ptr %second.place)
  %capacity = load WORD, ptr %first.place
  %fast = icmp sge WORD %capacity, FAST
  ret i1 %fast
}

; The performance cores in the affinity mask, else all its CPUs; or the container's quota if that is less.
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
  %cpu = phi i32 [0, %entry], [%next, %step]
  %all = phi WORD [0, %entry], [%all.next, %step]
  %fast = phi WORD [0, %entry], [%fast.next, %step]
  %at = lshr i32 %cpu, 3
  %place = getelementptr i8, ptr %mask, i32 %at
  %byte = load i8, ptr %place
  %bits = zext i8 %byte to i32
  %within = and i32 %cpu, 7
  %shifted = lshr i32 %bits, %within
  %allowed.here = trunc i32 %shifted to i1
  br i1 %allowed.here, label %rate, label %step
rate:
  %rated = call i1 @tedsl.is_fast(i32 %cpu)
  br label %step
step:
  %is.fast = phi i1 [false, %count], [%rated, %rate]
  %one = zext i1 %allowed.here to WORD
  %fast.one = zext i1 %is.fast to WORD
  %all.next = add WORD %all, %one
  %fast.next = add WORD %fast, %fast.one
  %none = icmp eq WORD %fast.next, 0
  %total = select i1 %none, WORD %all.next, WORD %fast.next
  %next = add i32 %cpu, 1
  %more = icmp ult i32 %next, 8192
  br i1 %more, label %count, label %look
look:
  %cpus = phi WORD [1, %entry], [%total, %step]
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
