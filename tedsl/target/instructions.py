"""The vector instructions that plain expressions become, as one table.

A row's `expression` says what the instruction computes, on unbounded integers or on floats:

    a, b           its operands, which must be known to fit the row's types
    shl, shr       shift by the constant `n`, which must be in `shifts`; `rshr` rounds to nearest
    sat            clamps to the range of the result's type
    sum            adds each `terms` neighbouring lanes
    a * 2**b       scales by a whole power of two, and rounds once
    rsqrt14(a)     one over the square root, to 14 bits
    c              the sum that it adds to
    a @ b          multiplies a matrix of `side` rows of `terms` by the transpose of another
    table[a]       looks `a` up in a table of `terms` bytes
    words[a]       the same in `terms` 32-bit words, by as many of `a`'s low bits as that takes

`ir/idioms.py` finds these forms in however a user spelt them, and `backend/selection/` emits them.
A matrix product spans several rows of a tile, so `autoschedule/matrices.py` tensorizes with it.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tedsl.target.target import Target


@dataclass(frozen=True)
class Variant:
    """An instruction at one width: the bytes in its widest vector, what it needs, LLVM's name."""

    bytes: int
    features: str
    intrinsic: str


@dataclass(frozen=True)
class Row:
    """One instruction on one set of types.

    `arguments` is what LLVM's intrinsic takes: `a` and `b`; `c`, a vector that the result is added
    to; `w`, which is `a` viewed as the result's type; a vector of `0`, `1`, `+n` or `-n`; the
    scalar `n`; `t`, the next register of a table; `T`, the table repeated to fill a register;
    `all`, a mask of every lane; and `mode`, which asks for the thread's own way of rounding.
    """

    architecture: str
    mnemonic: str
    expression: str
    operands: tuple[str, ...]
    result: str
    variants: tuple[Variant, ...]
    arguments: str = "a b"
    shifts: range = range(1)
    terms: int = 1
    side: int = 1


def _on_arm(
    expression: str,
    signature: str,
    a64: str | None,
    v7: str | None,
    bits: Sequence[int] = (8, 16, 32),
    shifts: str = "0 0",
    terms: int = 1,
) -> Iterator[Row]:
    """An instruction of NEON at each size of element.

    In `signature`, `s` and `u` are integers of that size, and `S` and `U` of twice that. `a64` and
    `v7` each give a mnemonic, an intrinsic and its arguments. `shifts` gives the least and the
    most, where `b` is the size.
    """
    for size in bits:
        types = {
            "s": f"int{size}",
            "u": f"uint{size}",
            "S": f"int{2 * size}",
            "U": f"uint{2 * size}",
        }
        *operands, result = (types[each] for each in signature.replace(">", ""))
        ends = {"b": size, "b-1": size - 1}
        least, most = (ends[each] if each in ends else int(each) for each in shifts.split())
        # Half a register will do, unless the size changes lane by lane or it would hold one lane.
        is_whole = signature != signature.lower() and (terms == 1 or size == 32)
        widths = (16,) if is_whole else (16, 8)
        for architecture, prefix, text in (("aarch64", "aarch64", a64), ("armv7", "arm", v7)):
            if text is not None:
                mnemonic, name, *arguments = text.split()
                name = f"llvm.{name}" if "." in name else f"llvm.{prefix}.neon.{name}"
                variants = tuple(Variant(width, "neon", name) for width in widths)
                yield Row(
                    architecture, mnemonic, expression, tuple(operands), result, variants,
                    " ".join(arguments or "ab"[: len(operands)]), range(least, most + 1), terms,
                )  # fmt: skip


def _neon() -> Iterator[Row]:
    for x, wide in ("sS", "uU"):
        same = f"{x}{x}>{x}"
        yield from _on_arm("sat(a + b)", same, f"{x}qadd {x}add.sat", f"vqadd {x}add.sat")
        yield from _on_arm("sat(a - b)", same, f"{x}qsub {x}sub.sat", f"vqsub {x}sub.sat")
        for expression, name in [
            ("shr(a + b)", "hadd"), ("rshr(a + b)", "rhadd"), ("shr(a - b)", "hsub")
        ]:  # fmt: skip
            if (x, name) != ("u", "hsub"):
                calls = f"{x}{name} {x}{name}", f"v{name} v{name}{x}"
                yield from _on_arm(expression, same, *calls, shifts="1 1")
        yield from _on_arm("abs(a - b)", f"{x}{x}>u", f"{x}abd {x}abd", f"vabd vabd{x}")
        yield from _on_arm("a * b", f"{x}{x}>{wide}", f"{x}mull {x}mull", f"vmull vmull{x}")
        calls = "rshrn rshrn a n", "vrshrn vrshiftn a -n"
        yield from _on_arm("rshr(a)", f"{wide}>{x}", *calls, shifts="1 b")
        calls = f"{x}rshr {x}rshl a -n", f"vrshr vrshift{x} a -n"
        yield from _on_arm("rshr(a)", f"{x}>{x}", *calls, shifts="1 b")
        calls = f"{x}qshl {x}qshl a +n", f"vqshl vqshift{x} a +n"
        yield from _on_arm("sat(shl(a))", f"{x}>{x}", *calls, shifts="1 b-1")
        # On AArch64, LLVM joins `addlp` and an addition into `adalp` by itself.
        yield from _on_arm("sum(a)", f"{x}>{wide}", None, f"vpadal vpadal{x} c a", terms=2)
        calls = f"{x}addlp {x}addlp", f"vpaddl vpaddl{x}"
        yield from _on_arm("sum(a)", f"{x}>{wide}", *calls, terms=2)
    # The unsigned difference is halved with its sign.
    yield from _on_arm("shr(a - b)", "uu>s", "uhsub uhsub", "vhsub vhsubu", shifts="1 1")
    calls = "sqshlu sqshlu a +n", "vqshlu vqshiftsu a +n"
    yield from _on_arm("sat(shl(a))", "s>u", *calls, shifts="1 b-1")
    yield from _on_arm("sat(abs(a))", "s>s", "sqabs sqabs", "vqabs vqabs")
    yield from _on_arm("sat(-a)", "s>s", "sqneg sqneg", "vqneg vqneg")
    for r in ("", "r"):
        calls = f"sq{r}dmulh sq{r}dmulh", f"vq{r}dmulh vq{r}dmulh"
        yield from _on_arm(f"sat({r}shr(a * b))", "ss>s", *calls, (16, 32), "b-1 b-1")
    for signature, un, v7 in [("U>u", "n", "u"), ("S>s", "n", "s"), ("S>u", "un", "su")]:
        x = signature[0].lower()
        yield from _on_arm("sat(a)", signature, f"{x}qxt{un} {x}qxt{un}", f"vqmov{un} vqmovn{v7}")
        for r in ("", "r"):
            name = f"q{r}shr{un}"
            calls = f"{x}{name} {x}{name} a n", f"v{name} vq{r}shiftn{v7} a -n"
            yield from _on_arm(f"sat({r}shr(a))", signature, *calls, shifts="1 b")
    for name, feature, a, b, result in [
        ("udot", "dotprod", "uint8", "uint8", "uint32"),
        ("sdot", "dotprod", "int8", "int8", "int32"),
        ("usdot", "i8mm", "uint8", "int8", "int32"),
    ]:
        variants = tuple(Variant(each, feature, f"llvm.aarch64.neon.{name}") for each in (16, 8))
        yield Row("aarch64", name, "sum(a * b)", (a, b), result, variants, "c a b", terms=4)
        if a == b:
            yield Row("aarch64", name, "sum(a)", (a,), result, variants, "c a 1", terms=4)
    for name, a, b in [
        ("ummla", "uint8", "uint8"),
        ("smmla", "int8", "int8"),
        ("usmmla", "uint8", "int8"),
    ]:
        variants = (Variant(16, "i8mm", f"llvm.aarch64.neon.{name}"),)
        yield Row("aarch64", name, "a @ b", (a, b), "int32", variants, "c a b", terms=8, side=2)
    pair = ("bfloat16", "bfloat16")
    variants = tuple(Variant(each, "bf16", "llvm.aarch64.neon.bfdot") for each in (16, 8))
    yield Row("aarch64", "bfdot", "sum(a * b)", pair, "float32", variants, "c a b", terms=2)
    variants = (Variant(16, "bf16", "llvm.aarch64.neon.bfmmla"),)
    yield Row("aarch64", "bfmmla", "a @ b", pair, "float32", variants, "c a b", terms=4, side=2)
    for name in ("fmlal", "fmlal2"):
        variants = (Variant(16, "fp16fml", f"llvm.aarch64.neon.{name}"),)
        yield Row("aarch64", name, "c + a * b", ("float16",) * 2, "float32", variants, "c a b")
    for count in (1, 2, 3, 4):
        name = f"llvm.aarch64.neon.tbl{count}"
        variants = Variant(16, "neon", name), Variant(8, "neon", name)
        yield _lookup("aarch64", "tbl", variants, "t " * count + "a", 16 * count)
        variant = Variant(8, "neon", f"llvm.arm.neon.vtbl{count}")
        yield _lookup("armv7", "vtbl", (variant,), "t " * count + "a", 8 * count)


def _lookup(
    architecture: str, mnemonic: str, variants: tuple[Variant, ...], arguments: str, size: int
) -> Row:
    types = ("uint8",), "uint8"
    return Row(architecture, mnemonic, "table[a]", *types, variants, arguments, terms=size)


def _widths(*names: str) -> tuple[Variant, ...]:
    """An x86 instruction at 128, 256 and 512 bits. The first two names begin with their feature."""
    features = [*(name.partition(".")[0] for name in names[:2]), "avx512bw"]
    parts = zip((16, 32, 64), features, names, strict=True)
    return tuple(Variant(width, feature, f"llvm.x86.{name}") for width, feature, name in parts)[
        ::-1
    ]


def _generic(name: str, *features: str) -> tuple[Variant, ...]:
    parts = zip((64, 32, 16), features, strict=True)
    return tuple(Variant(width, feature, f"llvm.{name}") for width, feature in parts)


# The bytes of each width of an instruction of AVX-512, with what more it needs.
_AVX512_WIDTHS = (64, ""), (32, " avx512vl"), (16, " avx512vl")


def _x86() -> Iterator[Row]:
    row = functools.partial(Row, "x86_64")
    for size, letter in ((8, "b"), (16, "w")):
        for x, kind, suffix in (("u", f"uint{size}", "us"), ("s", f"int{size}", "s")):
            for name, expression in (("add", "sat(a + b)"), ("sub", "sat(a - b)")):
                variants = _generic(f"{x}{name}.sat", "avx512bw", "avx2", "sse2")
                yield row(f"p{name}{suffix}{letter}", expression, (kind, kind), kind, variants)
        kind, name = f"uint{size}", f"pavg.{letter}"
        variants = _widths(f"sse2.{name}", f"avx2.{name}", f"avx512.{name}.512")
        yield row(f"pavg{letter}", "rshr(a + b)", (kind, kind), kind, variants, shifts=range(1, 2))
    for expression, kind, first, name, shift in [
        ("shr(a * b)", "uint16", "sse2.pmulhu.w", "pmulhu.w", 16),
        ("shr(a * b)", "int16", "sse2.pmulh.w", "pmulh.w", 16),
        ("rshr(a * b)", "int16", "ssse3.pmul.hr.sw.128", "pmul.hr.sw", 15),
    ]:
        variants = _widths(first, f"avx2.{name}", f"avx512.{name}.512")
        mnemonic, shifts = name.replace(".", ""), range(shift, shift + 1)
        yield row(mnemonic, expression, (kind, kind), kind, variants, shifts=shifts)

    variants = _generic("ctpop", "avx512vpopcntdq", *["avx512vpopcntdq avx512vl"] * 2)
    yield row("popcntd", "sum(popcount(a))", ("uint8",), "uint32", variants, "w", terms=4)
    variants = tuple(
        Variant(width, features, f"llvm.x86.avx512.vpdpbusd.{8 * width}")
        for width in (64, 32, 16)
        for features in (["avx512vnni"] if width == 64 else ["avx512vnni avx512vl", "avxvnni"])
    )
    yield row("pdpbusd", "sum(a * b)", ("uint8", "int8"), "int32", variants, "c a b", terms=4)
    yield row("pdpbusd", "sum(a)", ("uint8",), "int32", variants, "c a 1", terms=4)
    variants = tuple(
        Variant(width, f"avx512bf16{more}", f"llvm.x86.avx512bf16.dpbf16ps.{8 * width}")
        for width, more in _AVX512_WIDTHS
    )
    yield row("dpbf16ps", "sum(a * b)", ("bfloat16",) * 2, "float32", variants, "c a b", terms=2)
    for kind, name in (("float32", "ps"), ("float64", "pd")):
        variants = (Variant(64, "avx512f", f"llvm.x86.avx512.mask.scalef.{name}.512"),)
        yield row(f"scalef{name}", "a * 2**b", (kind, kind), kind, variants, "a b a all mode")
    variants = tuple(
        Variant(width, f"avx512f{more}", f"llvm.x86.avx512.rsqrt14.ps.{8 * width}")
        for width, more in _AVX512_WIDTHS
    )
    yield row("rsqrt14ps", "rsqrt14(a)", ("float32",), "float32", variants, "a a all")
    variants = _widths("ssse3.pmadd.ub.sw.128", "avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512")
    yield row("pmaddubsw", "sat(sum(a * b))", ("uint8", "int8"), "int16", variants, terms=2)
    yield row("pmaddubsw", "sum(a)", ("uint8",), "int16", variants, "a 1", terms=2)
    yield row("pmaddubsw", "sum(a)", ("int8",), "int16", variants, "1 a", terms=2)
    variants = _widths("sse2.pmadd.wd", "avx2.pmadd.wd", "avx512.pmaddw.d.512")
    yield row("pmaddwd", "sum(a * b)", ("int16", "int16"), "int32", variants, terms=2)
    yield row("pmaddwd", "sum(a)", ("int16",), "int32", variants, "a 1", terms=2)
    variants = _widths("sse2.psad.bw", "avx2.psad.bw", "avx512.psad.bw.512")
    yield row("psadbw", "sum(abs(a - b))", ("uint8", "uint8"), "uint64", variants, terms=8)
    yield row("psadbw", "sum(a)", ("uint8",), "uint64", variants, "a 0", terms=8)

    variants = _widths("ssse3.pshuf.b.128", "avx2.pshuf.b", "avx512.pshuf.b.512")
    yield _lookup("x86_64", "pshufb", variants, "T a", 16)
    variant = Variant(64, "avx512vbmi", "llvm.x86.avx512.permvar.qi.512")
    yield _lookup("x86_64", "permb", (variant,), "t a", 64)
    variant = Variant(64, "avx512vbmi", "llvm.x86.avx512.vpermi2var.qi.512")
    yield _lookup("x86_64", "perm[it]2b", (variant,), "t a t", 128)
    for mnemonic, width, features, name, arguments in [
        ("perm(d|ps)", 32, "avx2", "avx2.permd", "t a"),
        ("perm(d|ps)", 64, "avx512f", "avx512.permvar.si.512", "t a"),
        ("perm[it]2(d|ps)", 64, "avx512f", "avx512.vpermi2var.d.512", "t a t"),
    ]:
        variants, terms = (Variant(width, features, f"llvm.x86.{name}"),), arguments.count("t")
        yield row(
            mnemonic,
            "words[a]",
            ("uint32",),
            "uint32",
            variants,
            arguments,
            terms=terms * width // 4,
        )


ROWS = (*_neon(), *_x86())


def rows_of(target: Target) -> Mapping[str, Sequence[Row]]:
    """The rows that a target has, by expression, each with only the variants that it has."""
    return _available(target.architecture.name, target.features)


@functools.cache
def _available(architecture: str, features: frozenset[str]) -> Mapping[str, Sequence[Row]]:
    found: dict[str, list[Row]] = {}
    for row in ROWS:
        variants = tuple(x for x in row.variants if features.issuperset(x.features.split()))
        if row.architecture == architecture and variants:
            found.setdefault(row.expression, []).append(replace(row, variants=variants))
    return found


def word_rows(target: Target, bits: int = 32) -> Sequence[Row]:
    """The instructions that look up whole lanes of this many bits."""
    return rows_of(target).get("words[a]", ()) if bits == 32 else ()


def has_byte_dot_product(target: Target) -> bool:
    """Whether one instruction adds four products of bytes to each lane, as `sdot` and VNNI do."""
    return any(each.terms == 4 for each in rows_of(target).get("sum(a * b)", ()))


def multiplies(target: Target, dtype: str) -> bool:
    """Whether an instruction adds products of this narrow type to wider sums."""
    rows = (x for form in ("sum(a * b)", "c + a * b") for x in rows_of(target).get(form, ()))
    return any(each.operands == (dtype, dtype) for each in rows)
