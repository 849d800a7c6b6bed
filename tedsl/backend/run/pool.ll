; The thread pool. WORD is the pointer-wide integer, PAUSE the target's spin hint, and YIELDS whether
; a thread that spins should give way.
;
; tedsl_parallel deals a loop out in equal ranges, one for each thread, so that a thread tends to
; meet the data that it wrote in the stage before. A thread that finishes its own range takes chunks
; from the others'. The caller is thread 0, and never waits for a worker that has not turned up.

%range = type { WORD, WORD, [112 x i8] }     ; next, end; alone on its cache lines

@owner = internal global i32 0               ; the process id while a caller is using the pool
@process = internal global i32 0             ; whose threads these are: a forked child has none
@workers = internal global WORD 0
@epoch = internal global i32 0, align 128    ; counts jobs
@gate = internal global i32 0, align 128     ; 65536 while workers may join, plus those inside
@sleepers = internal global i32 0, align 128
; A mutex has 48 bytes in glibc and 64 on macOS, and a condition variable 48 in both.
@mutex = internal global [128 x i8] zeroinitializer, align 64
@wakeup = internal global [128 x i8] zeroinitializer, align 64
@task = internal global ptr null, align 128
@closure = internal global ptr null
@team = internal global WORD 0
@chunk = internal global WORD 0
@mode = internal global i32 0                ; how the caller rounds, so that every thread does alike
@status = internal global i32 0
@ranges = internal global [256 x %range] zeroinitializer, align 128

declare i32 @getpid()
declare i32 @sched_yield()
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_detach(WORD)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)

; One turn of a spin. Now and then it yields, in case there are more threads than cores.
define internal void @relax(i32 %turn) #0 {
  PAUSE
  %phase = and i32 %turn, 255
  %last = icmp eq i32 %phase, 255
  %due = and i1 %last, YIELDS
  br i1 %due, label %yield, label %done
yield:
  call i32 @sched_yield()
  br label %done
done:
  ret void
}

; Runs chunks from this thread's range, then from each other's, until none is left.
define internal void @work(WORD %id) #0 {
entry:
  %task = load ptr, ptr @task
  %closure = load ptr, ptr @closure
  %team = load WORD, ptr @team
  %chunk = load WORD, ptr @chunk
  br label %range
range:
  %victim = phi WORD [%id, %entry], [%neighbour, %exhausted]
  %next = getelementptr %range, ptr @ranges, WORD %victim, i32 0
  %end.slot = getelementptr %range, ptr @ranges, WORD %victim, i32 1
  %end = load WORD, ptr %end.slot
  br label %claim
claim:
  %begin = atomicrmw add ptr %next, WORD %chunk monotonic
  %any = icmp slt WORD %begin, %end
  br i1 %any, label %run, label %exhausted
run:
  %full = add WORD %begin, %chunk
  %stop = call WORD @llvm.smin(WORD %full, WORD %end)
  %result = call i32 %task(ptr %closure, WORD %begin, WORD %stop, WORD %id)
  %failed = icmp ne i32 %result, 0
  br i1 %failed, label %fail, label %claim
fail:
  store atomic i32 %result, ptr @status monotonic, align 4
  ret void
exhausted:
  %following = add WORD %victim, 1
  %wraps = icmp eq WORD %following, %team
  %neighbour = select i1 %wraps, WORD 0, WORD %following
  %round = icmp eq WORD %neighbour, %id
  br i1 %round, label %done, label %range
done:
  ret void
}

; Waits until the epoch is no longer %seen: spinning for about a millisecond, then asleep.
define internal i32 @await(i32 %seen) #0 {
entry:
  br label %spin
spin:
  %turn = phi i32 [0, %entry], [%turn.next, %idle]
  %now = load atomic i32, ptr @epoch acquire, align 4
  %same = icmp eq i32 %now, %seen
  br i1 %same, label %idle, label %awake
awake:
  ret i32 %now
idle:
  call void @relax(i32 %turn)
  %turn.next = add i32 %turn, 1
  %patient = icmp ult i32 %turn.next, 24000
  br i1 %patient, label %spin, label %doze
doze:
  call i32 @pthread_mutex_lock(ptr @mutex)
  atomicrmw add ptr @sleepers, i32 1 seq_cst
  br label %check
check:
  %later = load atomic i32, ptr @epoch seq_cst, align 4
  %still = icmp eq i32 %later, %seen
  br i1 %still, label %sleep, label %woken
sleep:
  call i32 @pthread_cond_wait(ptr @wakeup, ptr @mutex)
  br label %check
woken:
  atomicrmw sub ptr @sleepers, i32 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr @mutex)
  ret i32 %later
}

define internal ptr @worker(ptr %argument) #0 {
entry:
  %id = ptrtoint ptr %argument to WORD
  br label %wait
wait:
  %seen = phi i32 [0, %entry], [%epoch, %knock], [%epoch, %leave]
  %epoch = call i32 @await(i32 %seen)
  br label %knock
knock:
  %gate = load atomic i32, ptr @gate monotonic, align 4
  %open = icmp uge i32 %gate, 65536
  br i1 %open, label %enter, label %wait
enter:
  %joined = add i32 %gate, 1
  %swap = cmpxchg ptr @gate, i32 %gate, i32 %joined acquire monotonic
  %inside = extractvalue { i32, i1 } %swap, 1
  br i1 %inside, label %report, label %knock
report:
  %team = load WORD, ptr @team
  %wanted = icmp ult WORD %id, %team
  br i1 %wanted, label %help, label %leave
help:
  %mode = load i32, ptr @mode
  call void @tedsl.set_float_mode(i32 %mode)
  call void @work(WORD %id)
  br label %leave
leave:
  atomicrmw sub ptr @gate, i32 1 release
  br label %wait
}

; Starts workers until there are %wanted threads, or no more can be had. Returns how many there are.
define internal WORD @recruit(i32 %process, WORD %wanted) #0 {
entry:
  %handle = alloca WORD
  %known = load i32, ptr @process
  %ours = icmp eq i32 %known, %process
  br i1 %ours, label %count, label %reset
reset:
  store i32 %process, ptr @process
  store WORD 0, ptr @workers
  store atomic i32 0, ptr @gate monotonic, align 4
  store atomic i32 0, ptr @sleepers monotonic, align 4
  call i32 @pthread_mutex_init(ptr @mutex, ptr null)
  call i32 @pthread_cond_init(ptr @wakeup, ptr null)
  br label %count
count:
  %workers = load WORD, ptr @workers
  %id = add WORD %workers, 1
  %short = icmp ult WORD %id, %wanted
  br i1 %short, label %start, label %done
start:
  %argument = inttoptr WORD %id to ptr
  %error = call i32 @pthread_create(ptr %handle, ptr null, ptr @worker, ptr %argument)
  %started = icmp eq i32 %error, 0
  br i1 %started, label %note, label %done
note:
  %thread = load WORD, ptr %handle
  call i32 @pthread_detach(WORD %thread)
  store WORD %id, ptr @workers
  br label %count
done:
  %team = call WORD @llvm.umin(WORD %id, WORD %wanted)
  ret WORD %team
}

; Runs task(closure, begin, end, worker) over chunks of [begin, end), with worker below %threads.
; While another caller has the pool, the loop runs on the calling thread alone.
define i32 @tedsl_parallel(ptr %task, ptr %closure, WORD %begin, WORD %end, WORD %threads) #0 {
entry:
  %count = sub WORD %end, %begin
  %useful = call WORD @llvm.smin(WORD %threads, WORD %count)
  %wanted = call WORD @llvm.smin(WORD %useful, WORD 256)
  %several = icmp sgt WORD %wanted, 1
  br i1 %several, label %ask, label %alone
ask:
  %process = call i32 @getpid()
  %previous = atomicrmw xchg ptr @owner, i32 %process acquire
  %taken = icmp eq i32 %previous, %process
  br i1 %taken, label %alone, label %prepare
alone:
  %own = call i32 %task(ptr %closure, WORD %begin, WORD %end, WORD 0)
  ret i32 %own
prepare:
  %team = call WORD @recruit(i32 %process, WORD %wanted)
  %share = call WORD @share(WORD %count, WORD %team)
  %dealt = mul WORD %share, %team
  %extra = sub WORD %count, %dealt
  %sixteenth = lshr WORD %share, 4
  %chunk = call WORD @llvm.umax(WORD %sixteenth, WORD 1)
  store ptr %task, ptr @task
  store ptr %closure, ptr @closure
  store WORD %team, ptr @team
  store WORD %chunk, ptr @chunk
  %mode = call i32 @tedsl.float_mode()
  store i32 %mode, ptr @mode
  store atomic i32 0, ptr @status monotonic, align 4
  br label %deal
deal:
  %id = phi WORD [0, %prepare], [%id.next, %deal]
  %first = phi WORD [%begin, %prepare], [%last, %deal]
  %longer = icmp ult WORD %id, %extra
  %bonus = zext i1 %longer to WORD
  %length = add WORD %share, %bonus
  %last = add WORD %first, %length
  %next.slot = getelementptr %range, ptr @ranges, WORD %id, i32 0
  %end.slot = getelementptr %range, ptr @ranges, WORD %id, i32 1
  store WORD %first, ptr %next.slot
  store WORD %last, ptr %end.slot
  %id.next = add WORD %id, 1
  %more = icmp ult WORD %id.next, %team
  br i1 %more, label %deal, label %announce
announce:
  store atomic i32 65536, ptr @gate release, align 4
  atomicrmw add ptr @epoch, i32 1 seq_cst
  %asleep = load atomic i32, ptr @sleepers seq_cst, align 4
  %wake = icmp ne i32 %asleep, 0
  br i1 %wake, label %rouse, label %join
rouse:
  call i32 @pthread_mutex_lock(ptr @mutex)
  call i32 @pthread_cond_broadcast(ptr @wakeup)
  call i32 @pthread_mutex_unlock(ptr @mutex)
  br label %join
join:
  call void @work(WORD 0)
  atomicrmw sub ptr @gate, i32 65536 monotonic
  br label %drain
drain:
  %turn = phi i32 [0, %join], [%turn.next, %linger]
  %inside = load atomic i32, ptr @gate acquire, align 4
  %empty = icmp eq i32 %inside, 0
  br i1 %empty, label %finish, label %linger
linger:
  call void @relax(i32 %turn)
  %turn.next = add i32 %turn, 1
  br label %drain
finish:
  %status = load atomic i32, ptr @status monotonic, align 4
  store atomic i32 0, ptr @owner release, align 4
  ret i32 %status
}

; count / team, in floating point because not every ARMv7 core can divide integers.
define internal WORD @share(WORD %count, WORD %team) #0 {
  %a = sitofp WORD %count to double
  %b = sitofp WORD %team to double
  %ratio = fdiv double %a, %b
  %whole = fptosi double %ratio to WORD
  ret WORD %whole
}
