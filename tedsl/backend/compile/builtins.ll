; What LLVM's code generator may call without being asked, and a C compiler's own library would
; supply. WORD is the pointer-wide integer. Everything is weak, so a kernel's own definition wins.

define weak hidden ptr @memset(ptr %to, i32 %value, WORD %count) #0 {
entry:
  %byte = trunc i32 %value to i8
  br label %test
test:
  %at = phi WORD [0, %entry], [%next, %step]
  %more = icmp ult WORD %at, %count
  br i1 %more, label %step, label %done
step:
  %place = getelementptr i8, ptr %to, WORD %at
  store i8 %byte, ptr %place
  %next = add WORD %at, 1
  br label %test
done:
  ret ptr %to
}

define weak hidden ptr @memmove(ptr %to, ptr %from, WORD %count) #0 {
entry:
  %forwards = icmp ult ptr %to, %from
  br label %test
test:
  %copied = phi WORD [0, %entry], [%next, %step]
  %more = icmp ult WORD %copied, %count
  br i1 %more, label %step, label %done
step:
  %next = add WORD %copied, 1
  %mirrored = sub WORD %count, %next
  %at = select i1 %forwards, WORD %copied, WORD %mirrored
  %source = getelementptr i8, ptr %from, WORD %at
  %place = getelementptr i8, ptr %to, WORD %at
  %byte = load i8, ptr %source
  store i8 %byte, ptr %place
  br label %test
done:
  ret ptr %to
}

@memcpy = weak hidden alias ptr (ptr, ptr, WORD), ptr @memmove

; ARMV7 ONLY: the divisions of the ARM run-time ABI, which return quotient and remainder together.

define internal arm_aapcscc { i64, i64 } @unsigned(i64 %a, i64 %b) #0 {
entry:
  %spare = call i64 @llvm.ctlz(i64 %a, i1 false)
  %width = sub i64 64, %spare
  br label %test
test:
  %left = phi i64 [%width, %entry], [%bit, %step]
  %quotient = phi i64 [0, %entry], [%quotient.next, %step]
  %rest = phi i64 [%a, %entry], [%rest.next, %step]
  %more = icmp ne i64 %left, 0
  br i1 %more, label %step, label %done
step:
  %bit = sub i64 %left, 1
  %top = lshr i64 %rest, %bit
  %fits = icmp uge i64 %top, %b
  %digit = zext i1 %fits to i64
  %part = shl i64 %digit, %bit
  %quotient.next = or i64 %quotient, %part
  %taken = mul i64 %part, %b
  %rest.next = sub i64 %rest, %taken
  br label %test
done:
  %half = insertvalue { i64, i64 } poison, i64 %quotient, 0
  %both = insertvalue { i64, i64 } %half, i64 %rest, 1
  ret { i64, i64 } %both
}

define internal arm_aapcscc { i64, i64 } @signed(i64 %a, i64 %b) #0 {
  %a.size = call i64 @llvm.abs(i64 %a, i1 false)
  %b.size = call i64 @llvm.abs(i64 %b, i1 false)
  %sizes = call arm_aapcscc { i64, i64 } @unsigned(i64 %a.size, i64 %b.size)
  %size = extractvalue { i64, i64 } %sizes, 0
  %signs = xor i64 %a, %b
  %differ = icmp slt i64 %signs, 0
  %negated = sub i64 0, %size
  %quotient = select i1 %differ, i64 %negated, i64 %size
  %taken = mul i64 %quotient, %b
  %rest = sub i64 %a, %taken
  %half = insertvalue { i64, i64 } poison, i64 %quotient, 0
  %both = insertvalue { i64, i64 } %half, i64 %rest, 1
  ret { i64, i64 } %both
}

define internal arm_aapcscc { i32, i32 } @narrowed({ i64, i64 } %wide) #0 {
  %quotient.wide = extractvalue { i64, i64 } %wide, 0
  %rest.wide = extractvalue { i64, i64 } %wide, 1
  %quotient = trunc i64 %quotient.wide to i32
  %rest = trunc i64 %rest.wide to i32
  %half = insertvalue { i32, i32 } poison, i32 %quotient, 0
  %both = insertvalue { i32, i32 } %half, i32 %rest, 1
  ret { i32, i32 } %both
}

define weak hidden arm_aapcscc { i32, i32 } @__aeabi_uidivmod(i32 %a, i32 %b) #0 {
  %a.wide = zext i32 %a to i64
  %b.wide = zext i32 %b to i64
  %wide = call arm_aapcscc { i64, i64 } @unsigned(i64 %a.wide, i64 %b.wide)
  %both = call arm_aapcscc { i32, i32 } @narrowed({ i64, i64 } %wide)
  ret { i32, i32 } %both
}

define weak hidden arm_aapcscc { i32, i32 } @__aeabi_idivmod(i32 %a, i32 %b) #0 {
  %a.wide = sext i32 %a to i64
  %b.wide = sext i32 %b to i64
  %wide = call arm_aapcscc { i64, i64 } @signed(i64 %a.wide, i64 %b.wide)
  %both = call arm_aapcscc { i32, i32 } @narrowed({ i64, i64 } %wide)
  ret { i32, i32 } %both
}

@__aeabi_uidiv = weak hidden alias i32 (i32, i32), ptr @__aeabi_uidivmod
@__aeabi_idiv = weak hidden alias i32 (i32, i32), ptr @__aeabi_idivmod
@__aeabi_uldivmod = weak hidden alias { i64, i64 } (i64, i64), ptr @unsigned
@__aeabi_ldivmod = weak hidden alias { i64, i64 } (i64, i64), ptr @signed

; The unwind table of an imported function names this. Nothing throws, so it is never called.
define weak hidden void @__aeabi_unwind_cpp_pr0() #0 {
  ret void
}
