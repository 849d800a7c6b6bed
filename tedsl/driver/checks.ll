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
