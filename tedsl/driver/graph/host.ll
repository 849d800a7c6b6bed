; What a host graph's code calls. WORD is the pointer-wide integer.

; An array: its memory, the bytes that it has room for, and whether this call allocated them.
%tedsl.array = type { ptr, WORD, i1 }

declare i32 @posix_memalign(ptr, WORD, WORD)
declare void @free(ptr)

; Null if there is no memory. A caller with no C library lends %heap instead: two words, which hold
; the next free address and the last, and then the bytes themselves. Nothing goes back to it.
define internal ptr @tedsl.allocate(ptr %heap, WORD %bytes) #0 {
entry:
  %place = alloca ptr
  %absent = icmp eq ptr %heap, null
  br i1 %absent, label %ask, label %take
ask:
  %error = call i32 @posix_memalign(ptr %place, WORD 64, WORD %bytes)
  %failed = icmp ne i32 %error, 0
  %given = load ptr, ptr %place
  %result = select i1 %failed, ptr null, ptr %given
  ret ptr %result
take:
  %next = load WORD, ptr %heap
  %limit = getelementptr WORD, ptr %heap, i32 1
  %last = load WORD, ptr %limit
  %above = add WORD %next, 63
  %start = and WORD %above, -64
  %left = call WORD @llvm.usub.sat(WORD %last, WORD %start)
  %fits = icmp ule WORD %bytes, %left
  br i1 %fits, label %lend, label %refuse
lend:
  %end = add WORD %start, %bytes
  store WORD %end, ptr %heap
  %lent = inttoptr WORD %start to ptr
  ret ptr %lent
refuse:
  ret ptr null
}

define internal void @tedsl.release(ptr %heap, ptr %array) noinline #0 {
entry:
  %whole = load %tedsl.array, ptr %array
  %owned = extractvalue %tedsl.array %whole, 2
  %absent = icmp eq ptr %heap, null
  %freeable = and i1 %owned, %absent
  br i1 %freeable, label %free, label %done
free:
  %memory = extractvalue %tedsl.array %whole, 0
  call void @free(ptr %memory)
  br label %done
done:
  ret void
}

; Gives an array room for %bytes, of which the first %kept stay as they are. False if it cannot.
; Room at least doubles, so that growing by a row at a time takes linear time.
define internal i1 @tedsl.make_room(ptr %heap, ptr %array, WORD %bytes, WORD %kept) noinline #0 {
entry:
  %old = load %tedsl.array, ptr %array
  %room = extractvalue %tedsl.array %old, 1
  %fits = icmp ule WORD %bytes, %room
  br i1 %fits, label %done, label %grow
grow:
  %double = call WORD @llvm.uadd.sat(WORD %room, WORD %room)
  %wanted = call WORD @llvm.umax(WORD %bytes, WORD %double)
  %memory = call ptr @tedsl.allocate(ptr %heap, WORD %wanted)
  %failed = icmp eq ptr %memory, null
  br i1 %failed, label %refuse, label %move
move:
  %from = extractvalue %tedsl.array %old, 0
  call void @tedsl.copy_bytes(ptr %memory, ptr %from, WORD %kept)
  call void @tedsl.release(ptr %heap, ptr %array)
  %placed = insertvalue %tedsl.array { ptr null, WORD 0, i1 true }, ptr %memory, 0
  %new = insertvalue %tedsl.array %placed, WORD %wanted, 1
  store %tedsl.array %new, ptr %array
  br label %done
done:
  ret i1 true
refuse:
  ret i1 false
}

define internal void @tedsl.copy_bytes(ptr %to, ptr %from, WORD %bytes) noinline #0 {
entry:
  %whole = and WORD %bytes, -32
  br label %vectors
vectors:
  %at = phi WORD [0, %entry], [%next, %vector]
  %more = icmp ult WORD %at, %whole
  br i1 %more, label %vector, label %rest
vector:
  %source = getelementptr i8, ptr %from, WORD %at
  %place = getelementptr i8, ptr %to, WORD %at
  %line = load <32 x i8>, ptr %source, align 1
  store <32 x i8> %line, ptr %place, align 1
  %next = add WORD %at, 32
  br label %vectors
rest:
  %odd = phi WORD [%whole, %vectors], [%after, %single]
  %any = icmp ult WORD %odd, %bytes
  br i1 %any, label %single, label %done
single:
  %byte.source = getelementptr i8, ptr %from, WORD %odd
  %byte.place = getelementptr i8, ptr %to, WORD %odd
  %byte = load i8, ptr %byte.source
  store i8 %byte, ptr %byte.place
  %after = add WORD %odd, 1
  br label %rest
done:
  ret void
}
