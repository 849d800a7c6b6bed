; How many threads can run at full speed on macOS. The capitals are the names of sysctls.

declare i32 @sysctlbyname(ptr, ptr, ptr, ptr, i64)

; A sysctl's value, or 0 if there is no such name. Some have 32 bits and some 64.
define internal i64 @tedsl.sysctl(ptr %name) noinline #0 {
  %value = alloca i64
  %size = alloca i64
  store i64 0, ptr %value
  store i64 8, ptr %size
  call i32 @sysctlbyname(ptr %name, ptr %value, ptr %size, ptr null, i64 0)
  %result = load i64, ptr %value
  ret i64 %result
}

define internal i64 @tedsl.cpus() noinline #0 {
  %fast = call i64 @tedsl.sysctl(ptr FAST_CORES)
  %all = call i64 @tedsl.sysctl(ptr ALL_CORES)
  %known = icmp ne i64 %fast, 0
  %cores = select i1 %known, i64 %fast, i64 %all
  %result = call i64 @llvm.smax(i64 %cores, i64 1)
  ret i64 %result
}
