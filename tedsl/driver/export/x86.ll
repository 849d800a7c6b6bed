; Asks an x86 processor what it has. LLVM has no intrinsic for `cpuid`, and can assemble inline
; assembly only for the machine that it runs on, so these two functions are given as bytes.
; They are weak, so that LLVM concludes nothing from their empty bodies.

; Stores eax, ebx, ecx and edx:
;   push rbx; mov r8, rdx; mov eax, edi; mov ecx, esi; cpuid
;   mov [r8], eax; mov [r8+4], ebx; mov [r8+8], ecx; mov [r8+12], edx; pop rbx; ret
define weak hidden void @tedsl.cpuid(i32, i32, ptr) naked noinline optnone #0
    prologue [27 x i8] c"\53\49\89\D0\89\F8\89\F1\0F\A2\41\89\00\41\89\58\04\41\89\48\08\41\89\50\0C\5B\C3" {
  unreachable
}

;   xor ecx, ecx; xgetbv; ret
define weak hidden i32 @tedsl.xgetbv() naked noinline optnone #0
    prologue [6 x i8] c"\31\C9\0F\01\D0\C3" {
  unreachable
}

; One register of a leaf, or 0 for a leaf past the last, where a processor may answer anything.
define internal i32 @tedsl.leaf(i32 %leaf, i32 %subleaf, i32 %register) noinline #0 {
  %registers = alloca [4 x i32]
  %range = and i32 %leaf, -2147483648
  call void @tedsl.cpuid(i32 %range, i32 0, ptr %registers)
  %last = load i32, ptr %registers
  call void @tedsl.cpuid(i32 %leaf, i32 %subleaf, ptr %registers)
  %place = getelementptr i32, ptr %registers, i32 %register
  %value = load i32, ptr %place
  %exists = icmp ule i32 %leaf, %last
  %result = select i1 %exists, i32 %value, i32 0
  ret i32 %result
}

; XCR0, which says which registers the system saves. Reading it needs the feature OSXSAVE.
define internal i32 @tedsl.saved_state() noinline #0 {
entry:
  %features = call i32 @tedsl.leaf(i32 1, i32 0, i32 2)
  %bit = and i32 %features, 134217728
  %readable = icmp ne i32 %bit, 0
  br i1 %readable, label %read, label %none
read:
  %state = call i32 @tedsl.xgetbv()
  ret i32 %state
none:
  ret i32 0
}
