"""Where a running program learns whether its processor has each feature in `cpus.py`.

`host.py` asks in these places from Python, and an exported library asks in them from C.
"""

_AT_HWCAP, _AT_HWCAP2 = 16, 26
# ARM Linux, by architecture: the argument of `getauxval`, and a bit of its result (asm/hwcap.h).
HWCAPS = {
    "aarch64": {
        "aes": (_AT_HWCAP, 3),
        "sha2": (_AT_HWCAP, 6),
        "crc": (_AT_HWCAP, 7),
        "lse": (_AT_HWCAP, 8),
        "fullfp16": (_AT_HWCAP, 10),
        "rdm": (_AT_HWCAP, 12),
        "dotprod": (_AT_HWCAP, 20),
        "fp16fml": (_AT_HWCAP, 23),
        "i8mm": (_AT_HWCAP2, 13),
        "bf16": (_AT_HWCAP2, 14),
    },
    "armv7": {"neon": (_AT_HWCAP, 12), "vfp4": (_AT_HWCAP, 16), "hwdiv-arm": (_AT_HWCAP, 17)},
}

# Every Apple Silicon Mac has these. macOS 11 has no sysctl for most of them.
APPLE_SILICON = frozenset(
    {"neon", "aes", "sha2", "crc", "lse", "fullfp16", "fp16fml", "rdm", "dotprod"}
)
# What later ones add: the argument of `sysctlbyname`.
SYSCTLS = {"i8mm": "hw.optional.arm.FEAT_I8MM", "bf16": "hw.optional.arm.FEAT_BF16"}
# The fast cores, else all cores. An efficiency core would keep the others waiting after each loop.
CORE_SYSCTLS = ("hw.perflevel0.logicalcpu", "hw.logicalcpu")

# Linux gives its fastest core a `cpu_capacity` of 1024. One with under two thirds of that is slow.
FAST_CAPACITY = 683

_EAX, _EBX, _ECX, _EDX = range(4)
# x86: the leaf and subleaf of `cpuid` and a register of its result, with each feature's bit there.
CPUID = {
    (1, 0, _ECX): {
        "sse3": 0, "pclmul": 1, "ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20, "movbe": 22,
        "popcnt": 23, "aes": 25, "avx": 28, "f16c": 29,
    },
    (7, 0, _EBX): {
        "bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512ifma": 21,
        "avx512cd": 28, "sha": 29, "avx512bw": 30, "avx512vl": 31,
    },
    (7, 0, _ECX): {
        "avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "avx512vnni": 11, "avx512bitalg": 12,
        "avx512vpopcntdq": 14,
    },
    (7, 1, _EAX): {"avxvnni": 4, "avx512bf16": 5, "avxifma": 23},
    (7, 1, _EDX): {"avxvnniint8": 4, "avxvnniint16": 10},
    (0x80000001, 0, _ECX): {"lzcnt": 5},
}  # fmt: skip
# The bits of XCR0 by which the system promises to save a feature's registers. macOS sets those of
# AVX-512 only once a thread has used it.
SAVED_STATE = {"Linux": {"avx": 0x06, "avx512f": 0xE6}, "macOS": {"avx": 0x06}}
