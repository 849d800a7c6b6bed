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
    # Whether its code can run in the emulator.
    has_emulator: bool = False
    # LLVM features that only steer code generation.
    tuning: tuple[str, ...] = ()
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
            "generic x86-64 k8 opteron athlon64": "",
            "nocona amdfam10 barcelona": "sse3",
            "core2 atom bonnell btver1": "ssse3",
            "penryn": "sse4.1",
            "x86-64-v2 nehalem corei7 westmere silvermont slm goldmont goldmont-plus tremont": _V2,
            "sandybridge corei7-avx bdver1 btver2": f"{_V2} avx",
            "ivybridge core-avx-i": f"{_V2} f16c",
            "bdver2 bdver3": f"{_V2} f16c fma",
            "x86-64-v3 haswell core-avx2 broadwell skylake bdver4 znver1 znver2 znver3": _V3,
            "knl knm": f"{_V3} avx512cd",
            "alderlake raptorlake meteorlake gracemont": f"{_V3} avxvnni gfni",
            "arrowlake arrowlake-s lunarlake pantherlake sierraforest grandridge "
            "clearwaterforest": f"{_V3} avxvnni avxvnniint8 gfni",
            "x86-64-v4 skylake-avx512 skx": _V4,
            "cannonlake": f"{_V4} avx512vbmi",
            "cascadelake cooperlake": f"{_V4} avx512vnni",
            "icelake-client icelake-server tigerlake rocketlake znver4": _ICELAKE,
            "sapphirerapids emeraldrapids graniterapids diamondrapids znver5": (
                f"{_ICELAKE} avxvnni"
            ),
        }
    ),
    inert_features=("64bit", "adx", "cmov", "cx16", "mmx", "sse", "sse4a", "avx512fp16", "vaes"),
    register_files=(("avx512f", 64, 32), ("avx", 32, 16), ("sse2", 16, 16)),
    capabilities={
        "fused_multiply_add": "fma",
        "float16_conversion": "f16c",
        "float_rounding": "sse4.1",
        "masked_memory": "avx",
        "masked_bytes": "avx512bw",
        "structure_memory": "",
        "divide32": "sse2",
        "wide_integers": "sse2",
        "saturating_conversion": "",
        "multiply_by_lane": "",
    },
    spin_hint="@llvm.x86.sse2.pause()",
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
    features=_by_name({"neon crc": "", "dotprod i8mm rdm bf16 fullfp16 aes sha2": "neon"}),
    cpus=_by_name(
        {
            "generic cortex-a34 cortex-a35 cortex-a53 cortex-a57 cortex-a72 cortex-a73 a64fx "
            "carmel cyclone exynos-m3 falkor kryo thunderx thunderx2t99": "",
            "cortex-a55 cortex-a65 cortex-a75 cortex-a76 cortex-a77 cortex-a78 cortex-a78ae "
            "cortex-a78c cortex-x1 cortex-x1c neoverse-e1 neoverse-n1 apple-a13 apple-a14 "
            "apple-m1 exynos-m4 exynos-m5 tsv110": "dotprod rdm",
            "cortex-a510 cortex-a520 cortex-a710 cortex-a715 cortex-a720 cortex-a725 cortex-x2 "
            "cortex-x3 cortex-x4 cortex-x925 neoverse-n2 neoverse-n3 neoverse-v1 neoverse-v2 "
            "neoverse-v3 grace cobalt-100 ampere1 ampere1a oryon-1 apple-a15 apple-a16 apple-a17 "
            "apple-m2 apple-m3 apple-m4": "dotprod i8mm rdm",
        }
    ),
    inert_features=("v8a", "fp-armv8", "crypto", "fp16fml", "lse", "sve", "sve2", "sme"),
    versions=_by_name(
        {
            "v8.1a v8.2a v8.3a": "rdm",
            "v8.4a v8.5a v9a": "dotprod rdm",
            "v8.6a v8.7a v9.2a": "dotprod i8mm rdm",
        }
    ),
    register_files=(("neon", 16, 32),),
    capabilities={
        **_by_name({"fused_multiply_add float16_conversion float_rounding divide32": "neon"}),
        **_by_name({"wide_integers saturating_conversion": "neon"}),
        "multiply_by_lane": "neon",
        "structure_memory": "neon",
        "masked_bytes": "",
        "masked_memory": "",
    },
    spin_hint="@llvm.aarch64.isb(i32 15)",
    in_order_cpus=("cortex-a34", "cortex-a35", "cortex-a53", "cortex-a55"),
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
            "cortex-a55 cortex-a57 cortex-a72 cortex-a73 cortex-a75 cortex-a76 krait": (
                "vfp4 hwdiv-arm"
            ),
        }
    ),
    inert_features=("vfp3", "d32", "thumb2", "fp16", "hwdiv", "v7", "crc", "crypto", "fp-armv8"),
    register_files=(("neon", 16, 16),),
    capabilities={
        **_by_name({"fused_multiply_add float16_conversion float_rounding masked_memory": ""}),
        **_by_name({"wide_integers saturating_conversion": ""}),
        "divide32": "hwdiv-arm",
        "multiply_by_lane": "neon",
        "structure_memory": "neon",
        "masked_bytes": "",
    },
    spin_hint="@llvm.arm.hint(i32 1)",
    has_emulator=True,
    # Without this, code is scheduled with little regard for registers, and full tiles spill.
    tuning=("use-misched",),
)

ARCHITECTURES = (X86_64, AARCH64, ARMV7)


def typical_caches(cpu: str) -> dict[int, int]:
    """One core's data bytes at levels 1 and 2, for a CPU that cannot be asked."""
    if cpu.startswith("apple-m"):
        return {1: 128 * 1024, 2: 3 * 2**20}
    return {1: 32 * 1024, 2: 512 * 1024}
