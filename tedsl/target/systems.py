"""What each operating system asks of machine code: triples, file formats and symbol names."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class System:
    """An operating system. `triples` and `oldest_cpus` go by the name of an architecture."""

    name: str
    # Matches what follows the architecture in a triple.
    pattern: str
    triples: Mapping[str, str]
    # The CPU of a target that names none, where that is newer than the architecture's baseline.
    oldest_cpus: Mapping[str, str]
    object_format: str
    library_suffix: str
    # What an object file puts before each C name.
    symbol_prefix: str
    # RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE, with which `dlopen` keeps a library loaded for good.
    pinning_mode: int
    # Whether a thread that spins should call `sched_yield`. On macOS that drops it to the lowest
    # priority for a time slice, and the next loop would wait for it.
    yields_while_spinning: bool


LINUX = System(
    name="Linux",
    pattern=r"([a-z]+-)?linux(-gnu(eabihf)?)?",
    # In four parts: LLVM reads `armv7l-linux-gnueabihf` as soft-float.
    triples={
        "x86_64": "x86_64-unknown-linux-gnu",
        "aarch64": "aarch64-unknown-linux-gnu",
        "armv7": "armv7l-unknown-linux-gnueabihf",
    },
    oldest_cpus={},
    object_format="elf",
    library_suffix=".so",
    symbol_prefix="",
    pinning_mode=0x1 | 0x4 | 0x1000,
    yields_while_spinning=True,
)

MACOS = System(
    name="macOS",
    pattern=r"(apple-)?(darwin|macosx?)[\d.]*(-none)?",
    # Darwin 20 is macOS 11, the first for Apple Silicon.
    triples={"aarch64": "arm64-apple-darwin20.0.0", "x86_64": "x86_64-apple-darwin20.0.0"},
    oldest_cpus={"aarch64": "apple-m1", "x86_64": "penryn"},
    object_format="macho",
    library_suffix=".dylib",
    symbol_prefix="_",
    pinning_mode=0x1 | 0x10 | 0x80,
    yields_while_spinning=False,
)

SYSTEMS = (LINUX, MACOS)
