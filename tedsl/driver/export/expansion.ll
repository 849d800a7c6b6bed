; Fills a library's block of constants, once. WORD is the pointer-wide integer, and SCRATCH the bytes
; of workspace that `@tedsl.expand` needs.

; -1 once the block is ready, and the process id while a thread of that process is filling it.
@tedsl.filler = internal global i32 0

declare i32 @getpid()
declare i32 @sched_yield()
declare i32 @posix_memalign(ptr, WORD, WORD)
declare void @free(ptr)

; Copies whole cache lines.
define internal void @tedsl.copy(ptr %to, ptr %from, WORD %bytes) noinline #0 {
entry:
  br label %test
test:
  %at = phi WORD [0, %entry], [%next, %step]
  %more = icmp ult WORD %at, %bytes
  br i1 %more, label %step, label %done
step:
  %source = getelementptr i8, ptr %from, WORD %at
  %place = getelementptr i8, ptr %to, WORD %at
  %line = load <16 x i32>, ptr %source, align 16
  store <16 x i32> %line, ptr %place, align 16
  %next = add WORD %at, 64
  br label %test
done:
  ret void
}

; The block, or null if there is no memory to fill it with.
define ptr @tedsl.constants_ready() #0 {
entry:
  %place = alloca ptr
  br label %look
look:
  %filler = load atomic i32, ptr @tedsl.filler acquire, align 4
  %ready = icmp eq i32 %filler, -1
  br i1 %ready, label %done, label %ask
ask:
  ; A forked child finds its parent's id here, and starts again.
  %process = call i32 @getpid()
  %taken = icmp eq i32 %filler, %process
  br i1 %taken, label %wait, label %claim
wait:
  call i32 @sched_yield()
  br label %look
claim:
  %swap = cmpxchg ptr @tedsl.filler, i32 %filler, i32 %process acquire monotonic
  %ours = extractvalue { i32, i1 } %swap, 1
  br i1 %ours, label %allocate, label %look
allocate:
  %error = call i32 @posix_memalign(ptr %place, WORD 64, WORD SCRATCH)
  %failed = icmp ne i32 %error, 0
  br i1 %failed, label %refuse, label %fill
refuse:
  store atomic i32 0, ptr @tedsl.filler release, align 4
  ret ptr null
fill:
  %scratch = load ptr, ptr %place
  call i32 @tedsl.expand(ptr %scratch)
  call void @free(ptr %scratch)
  br label %done
done:
  ret ptr @tedsl.block
}
