"""What each processor family offers: CPU names, instruction-set features and register files.

LLVM ends the process on a name that it does not know, so only the names here reach it.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from tedsl.target.systems import LINUX

# The bytes in a cache line. Buffers are aligned to one. Apple's level 2 lines are twice as long.
CACHE_LINE = 64


@dataclass(frozen=True)
class Architecture:
    """A processor family. `features` maps each feature to those that it implies."""

    name: str
    aliases: tuple[str, ...]
    pointer_bits: int
    intrinsic_prefix: str
    baseline: str
    # The CPU that has only the baseline. LLVM's models of single ARMv7 cores give worse code.
    baseline_cpu: str
    features: Mapping[str, str]
    cpus: Mapping[str, str]
    # Accepted in -mattr, but no generated instruction needs them.
    inert_features: tuple[str, ...]
    # (feature, bytes in a register, registers): the first row whose feature is on applies.
    register_files: tuple[tuple[str, int, int], ...]
    # A capability that the compiler asks about -> features, any one of which provides it.
    capabilities: Mapping[str, str]
    # The LLVM call that tells a core that it is only waiting.
    spin_hint: str
    # LLVM IR for `i32 @tedsl.float_mode()` and `void @tedsl.set_float_mode(i32)`: the register
    # that says how this thread rounds, and whether it flushes subnormals to zero.
    float_mode: str
    default_float_mode: int = 0
    # Whether its code can run in the emulator.
    has_emulator: bool = False
    # Accepted in -mattr with a warning, since no code is generated for them.
    unused_features: tuple[str, ...] = ()
    # LLVM features that only steer code generation.
    tuning: tuple[str, ...] = ()
    # CPUs whose loops of matrix instructions have no slots to spare for pairs of vector loads.
    unpaired_cpus: tuple[str, ...] = ()
    # CPUs that run instructions in order, for which loads are grouped.
    in_order_cpus: tuple[str, ...] = ()
    # LLVM's command-line options, which hold for the whole process.
    llvm_options: tuple[str, ...] = ()
    # Whether LLVM may sum sign-extended differences of bytes with an unsigned instruction.
    loses_byte_signs: bool = False
    # The linker's version script for the C library's symbols.
    libc_versions: str = "{};"

    # Names in -mattr that stand for several features.
    versions: Mapping[str, str] = field(default_factory=dict)

    @property
    def triple(self) -> str:
        """Its triple on Linux."""
        return LINUX.triples[self.name]

    def closure(self, features: Iterable[str]) -> frozenset[str]:
        """`features` and everything that they imply."""
        found = set(features)
        for feature in tuple(found):
            found |= self.closure(self.features[feature].split())
        return frozenset(found)


def _by_name(groups: Mapping[str, str]) -> dict[str, str]:
    return {name: features for names, features in groups.items() for name in names.split()}


def _float_mode(read: str, write: str) -> str:
    return (
        f"define internal i32 @tedsl.float_mode() #0 {{ {read} ret i32 %mode }}\n"
        f"define internal void @tedsl.set_float_mode(i32 %mode) #0 {{ {write} ret void }}\n"
    )


_V2 = "sse4.2 popcnt"
_V3 = f"{_V2} avx2 fma f16c bmi bmi2 lzcnt movbe"
_V4 = f"{_V3} avx512bw avx512cd avx512dq avx512vl"
_ICELAKE = f"{_V4} avx512vnni avx512vbmi avx512vbmi2 avx512bitalg avx512vpopcntdq gfni"

X86_64 = Architecture(
    name="x86_64",
    aliases=("x86_64", "amd64"),
    pointer_bits=64,
    intrinsic_prefix="llvm.x86.",
    baseline="sse2",
    baseline_cpu="x86-64",
    features={
        **_by_name({"sse2 popcnt bmi bmi2 lzcnt movbe": "", "sse3 gfni aes pclmul sha": "sse2"}),
        "ssse3": "sse3",
        "sse4.1": "ssse3",
        "sse4.2": "sse4.1",
        "avx": "sse4.2",
        **_by_name({"avx2 fma f16c": "avx", "avxvnni avxvnniint8 avxvnniint16 avxifma": "avx2"}),
        "avx512f": "avx2 fma f16c",
        **_by_name(
            {
                "avx512bw avx512cd avx512dq avx512vl avx512vnni avx512vpopcntdq avx512ifma": (
                    "avx512f"
                ),
                "avx512vbmi avx512vbmi2 avx512bitalg avx512bf16": "avx512bw",
            }
        ),
    },
    cpus=_by_name(
        {
            "generic x86-64 k8 opteron athlon64 athlon-fx": "",
            "nocona amdfam10 barcelona k8-sse3 opteron-sse3 athlon64-sse3": "sse3",
            "core2 core_2_duo_ssse3 atom bonnell btver1": "ssse3",
            "penryn core_2_duo_sse4_1": "sse4.1",
            "x86-64-v2 nehalem corei7 core_i7_sse4_2 westmere core_aes_pclmulqdq silvermont slm "
            "atom_sse4_2 atom_sse4_2_movbe goldmont goldmont-plus goldmont_plus tremont": _V2,
            "sandybridge corei7-avx core_2nd_gen_avx bdver1 btver2": f"{_V2} avx",
            "ivybridge core-avx-i core_3rd_gen_avx": f"{_V2} f16c",
            "bdver2 bdver3": f"{_V2} f16c fma",
            "x86-64-v3 haswell core-avx2 core_4th_gen_avx core_4th_gen_avx_tsx broadwell "
            "core_5th_gen_avx core_5th_gen_avx_tsx skylake bdver4 znver1 znver2 znver3": _V3,
            "knl knm mic_avx512": f"{_V3} avx512cd",
            "alderlake raptorlake meteorlake gracemont": f"{_V3} avxvnni gfni",
            "arrowlake arrowlake-s arrowlake_s lunarlake pantherlake wildcatlake sierraforest "
            "grandridge clearwaterforest": f"{_V3} avxvnni avxvnniint8 gfni",
            "x86-64-v4 skylake-avx512 skylake_avx512 skx": _V4,
            "cannonlake": f"{_V4} avx512vbmi",
            "cascadelake": f"{_V4} avx512vnni",
            "cooperlake": f"{_V4} avx512vnni avx512bf16",
            "icelake-client icelake_client icelake-server icelake_server tigerlake rocketlake": (
                _ICELAKE
            ),
            "znver4": f"{_ICELAKE} avx512bf16",
            "sapphirerapids emeraldrapids graniterapids graniterapids-d graniterapids_d "
            "diamondrapids novalake znver5": f"{_ICELAKE} avxvnni avx512bf16",
        }
    ),
    inert_features=("64bit", "adx", "cmov", "cx16", "mmx", "sse", "sse4a", "vaes"),
    unused_features=("avx512fp16", "amx-tile", "amx-int8", "amx-bf16"),
    register_files=(("avx512f", 64, 32), ("avx", 32, 16), ("sse2", 16, 16)),
    capabilities={
        "fused_multiply_add": "fma",
        "float16_conversion": "f16c",
        "float16_arithmetic": "",
        "float_rounding": "sse4.1",
        "masked_memory": "avx",
        "masked_bytes": "avx512bw",
        "mask_registers": "avx512f",
        "structure_memory": "",
        "divide32": "sse2",
        "wide_integers": "sse2",
        "saturating_conversion": "",
        "multiply_by_lane": "",
        "nan_extremes": "",
    },
    spin_hint="@llvm.x86.sse2.pause()",
    float_mode=_float_mode(
        "%at = alloca i32 call void @llvm.x86.sse.stmxcsr(ptr %at) %mode = load i32, ptr %at",
        "%at = alloca i32 store i32 %mode, ptr %at call void @llvm.x86.sse.ldmxcsr(ptr %at)",
    ),
    default_float_mode=0x1F80,
    # That pass aborts the process on some masked loads, whose size it takes to be known.
    llvm_options=("-x86-disable-avoid-SFB",),
    loses_byte_signs=True,
    # Asked for no version, glibc gives its oldest condition variables, which allocate.
    libc_versions="GLIBC_2.3.2 { global: pthread_cond_*; };",
)

AARCH64 = Architecture(
    name="aarch64",
    aliases=("aarch64", "arm64"),
    pointer_bits=64,
    intrinsic_prefix="llvm.aarch64.",
    baseline="neon",
    baseline_cpu="generic",
    features={
        **_by_name({"neon crc lse": "", "dotprod i8mm rdm bf16 fullfp16 aes sha2": "neon"}),
        "fp16fml": "fullfp16",
    },
    cpus=_by_name(
        {
            "generic cortex-a34 cortex-a35 cortex-a53 cortex-a57 cortex-a72 cortex-a73 cyclone "
            "apple-a7 apple-a8 apple-a9 exynos-m3 kryo thunderx thunderxt81 thunderxt83 "
            "thunderxt88": "",
            "apple-a10 falkor": "rdm",
            "thunderx2t99 thunderx3t110": "lse rdm",
            "saphira": "dotprod lse rdm",
            "a64fx apple-a11 apple-a12 apple-s4 apple-s5 carmel": "fullfp16 lse rdm",
            "cortex-a55 cortex-a65 cortex-a65ae cortex-a75 cortex-a76 cortex-a76ae cortex-a77 "
            "cortex-a78 cortex-a78ae cortex-a78c cortex-x1 cortex-x1c neoverse-e1 neoverse-n1 "
            "exynos-m4 exynos-m5": "dotprod fullfp16 lse rdm",
            "cortex-r82 cortex-r82ae apple-a13 apple-a14 apple-m1 apple-s6 apple-s7 apple-s8 "
            "tsv110": "dotprod fp16fml lse rdm",
            "ampere1 ampere1a ampere1b": "bf16 dotprod fullfp16 i8mm lse rdm",
            "cortex-a320 cortex-a510 cortex-a520 cortex-a520ae cortex-a710 cortex-a715 cortex-a720 "
            "cortex-a720ae cortex-a725 cortex-x2 cortex-x3 cortex-x4 cortex-x925 c1-nano c1-pro "
            "c1-premium c1-ultra neoverse-512tvb neoverse-n2 neoverse-n3 neoverse-v1 neoverse-v2 "
            "neoverse-v3 neoverse-v3ae grace gb10 olympus cobalt-100 oryon-1 "
            "ampere1c fujitsu-monaka apple-a15 apple-a16 apple-a17 apple-a18 apple-a19 apple-s9 "
            "apple-s10 apple-m2 apple-m3 apple-m4 apple-m5": "bf16 dotprod fp16fml i8mm lse rdm",
        }
    ),
    inert_features=("v8a", "fp-armv8", "crypto"),
    unused_features=("sve", "sve2", "sme", "sme2"),
    versions=_by_name(
        {
            "v8.1a v8.2a v8.3a": "lse rdm",
            "v8.4a v8.5a v9a v8r": "dotprod lse rdm",
            "v8.6a v8.7a v8.8a v8.9a v9.1a v9.2a v9.3a v9.4a v9.5a v9.6a v9.7a": (
                "bf16 dotprod i8mm lse rdm"
            ),
        }
    ),
    register_files=(("neon", 16, 32),),
    capabilities={
        **_by_name({"fused_multiply_add float16_conversion float_rounding divide32": "neon"}),
        **_by_name({"wide_integers saturating_conversion": "neon"}),
        "float16_arithmetic": "fullfp16",
        "multiply_by_lane": "neon",
        "nan_extremes": "neon",
        "structure_memory": "neon",
        "masked_bytes": "",
        "mask_registers": "",
        "masked_memory": "",
    },
    spin_hint="@llvm.aarch64.isb(i32 15)",
    float_mode=_float_mode(
        "%all = call i64 @llvm.aarch64.get.fpcr() %mode = trunc i64 %all to i32",
        "%all = zext i32 %mode to i64 call void @llvm.aarch64.set.fpcr(i64 %all)",
    ),
    unpaired_cpus=("neoverse-v2", "grace"),
    in_order_cpus=(
        *("cortex-a34", "cortex-a35", "cortex-a53", "cortex-a55", "cortex-a320", "cortex-a510"),
        *("cortex-a520", "cortex-a520ae", "c1-nano", "cortex-r82", "cortex-r82ae"),
    ),
    has_emulator=True,
)

ARMV7 = Architecture(
    name="armv7",
    aliases=("armv7l", "armv7", "armv7a", "armv7hl", "armv8l", "arm"),
    pointer_bits=32,
    intrinsic_prefix="llvm.arm.",
    baseline="neon",
    baseline_cpu="generic",
    features={"neon": "", "vfp4": "neon", "hwdiv-arm": ""},
    cpus=_by_name(
        {
            "generic cortex-a8 cortex-a9": "",
            "cortex-a5": "vfp4",
            "cortex-a7 cortex-a12 cortex-a15 cortex-a17 cortex-a32 cortex-a35 cortex-a53 "
            "cortex-a55 cortex-a57 cortex-a72 cortex-a73 cortex-a75 cortex-a76 cortex-a76ae "
            "cortex-a77 cortex-a78 cortex-a78ae cortex-a78c cortex-a510 cortex-a710 cortex-r52 "
            "cortex-r52plus cortex-x1 cortex-x1c cyclone exynos-m3 exynos-m4 exynos-m5 krait kryo "
            "neoverse-n1 neoverse-n2 neoverse-v1 swift": "vfp4 hwdiv-arm",
        }
    ),
    inert_features=("vfp3", "d32", "thumb2", "fp16", "hwdiv", "v7", "crc", "crypto", "fp-armv8"),
    register_files=(("neon", 16, 16),),
    capabilities={
        **_by_name({"fused_multiply_add float16_conversion float_rounding masked_memory": ""}),
        **_by_name({"wide_integers saturating_conversion float16_arithmetic": ""}),
        "divide32": "hwdiv-arm",
        "multiply_by_lane": "neon",
        "nan_extremes": "neon",
        "structure_memory": "neon",
        "masked_bytes": "",
        "mask_registers": "",
    },
    spin_hint="@llvm.arm.hint(i32 1)",
    float_mode=_float_mode(
        "%mode = call i32 @llvm.arm.get.fpscr()", "call void @llvm.arm.set.fpscr(i32 %mode)"
    ),
    has_emulator=True,
    # Without this, code is scheduled with little regard for registers, and full tiles spill.
    tuning=("use-misched",),
)

ARCHITECTURES = (X86_64, AARCH64, ARMV7)


def typical_caches(cpu: str) -> dict[int, int]:
    """One core's data bytes at levels 1 and 2, for a CPU that cannot be asked."""
    if cpu.startswith("apple-m"):
        return {1: 128 * 1024, 2: 3 * 2**20}
    if cpu.startswith(("neoverse-v2", "neoverse-v3", "grace")):
        return {1: 64 * 1024, 2: 2**20}
    return {1: 32 * 1024, 2: 512 * 1024}
