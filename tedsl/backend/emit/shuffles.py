"""Emits a shuffle of any number of vectors and scalars, from LLVM's shuffle of two."""

from collections.abc import Sequence

from tedsl.backend.emit.text import Code, Value, vector_of


def _lanes(value: Value) -> int:
    return int(value.type[1:].partition(" ")[0]) if value.type[0] == "<" else 1


def _two(code: Code, element: str, a: Value, b: Value | None, picks: Sequence[int | None]) -> Value:
    mask = ", ".join(f"i32 {'poison' if pick is None else pick}" for pick in picks)
    second = b or Value(a.type, "poison")
    kind = vector_of(element, len(picks))
    return code.value(kind, f"shufflevector {a}, {second}, <{len(picks)} x i32> <{mask}>")


def splat(code: Code, scalar: Value, lanes: int) -> Value:
    kind = vector_of(scalar.type, lanes)
    if not scalar.name.startswith("%"):
        return Value(kind, f"splat ({scalar})")
    first = code.value(kind, f"insertelement {kind} poison, {scalar}, i32 0")
    return code.value(
        kind, f"shufflevector {first}, {kind} poison, <{lanes} x i32> zeroinitializer"
    )


def shuffle(code: Code, element: str, sources: Sequence[Value], picks: Sequence[int]) -> Value:
    origins = [(source, lane) for source in sources for lane in range(_lanes(source))]
    chosen = [origins[pick] for pick in picks]
    if len(chosen) == 1:
        source, lane = chosen[0]
        return (
            code.value(element, f"extractelement {source}, i32 {lane}")
            if _lanes(source) > 1
            else source
        )
    if (repeated := _repeated_word(code, element, chosen)) is not None:
        return repeated
    if (woven := _interleaved(code, element, chosen)) is not None:
        return woven
    vectors = [source for source in dict.fromkeys(sources) if _lanes(source) > 1]
    if vectors:
        result = _merged(code, element, vectors, chosen)
    else:
        known = (str(each) if each.name[0] != "%" else f"{element} poison" for each, _ in chosen)
        result = Value(vector_of(element, len(chosen)), f"<{', '.join(known)}>")
    for position, (source, _) in enumerate(chosen):
        if _lanes(source) == 1 and (vectors or source.name[0] == "%"):
            result = code.value(result.type, f"insertelement {result}, {source}, i32 {position}")
    return result


def _repeated_word(code: Code, element: str, chosen: Sequence[tuple[Value, int]]) -> Value | None:
    """A run of small integers that repeats is a broadcast of one wider integer."""
    source, first = chosen[0]
    run = len(set(chosen))
    bits = run * int(element[1:]) if element in ("i8", "i16") else 0
    wanted = [(source, first + at) for at in range(run)] * (len(chosen) // run)
    is_aligned = first % run == _lanes(source) % run == 0
    if bits not in (16, 32, 64) or run in (1, len(chosen)) or chosen != wanted or not is_aligned:
        return None
    count, word = len(chosen) // run, f"i{bits}"
    words = code.convert("bitcast", source, vector_of(word, _lanes(source) // run))
    if _lanes(words) == 1:
        spread = splat(code, words, count)
    else:
        spread = _two(code, word, words, None, [first // run] * count)
    return code.convert("bitcast", spread, vector_of(element, len(chosen)))


def _interleaved(code: Code, element: str, chosen: Sequence[tuple[Value, int]]) -> Value | None:
    """Three or four vectors taken in turn, in the form that LLVM has good shuffles for."""
    lanes = _lanes(chosen[0][0])
    channels = [source for source, _ in chosen[: len(chosen) // lanes]]
    wanted = [(source, lane) for lane in range(lanes) for source in channels]
    if len(channels) not in (3, 4) or lanes == 1 or chosen != wanted:
        return None
    if any(each.type != channels[0].type for each in channels):
        return None
    first = _two(code, element, channels[0], channels[1], range(2 * lanes))
    second = _two(code, element, channels[2], channels[-1], range(2 * lanes))
    picks = [at * lanes + lane for lane in range(lanes) for at in range(len(channels))]
    return _two(code, element, first, second, picks)


def _merged(
    code: Code, element: str, vectors: Sequence[Value], chosen: Sequence[tuple[Value, int]]
) -> Value:
    """The lanes that come from these vectors, each in its final place."""
    if len(vectors) <= 2 and vectors[0].type == vectors[-1].type:
        starts = {vector: at * _lanes(vector) for at, vector in enumerate(vectors)}
        picks = [starts[source] + lane if source in starts else None for source, lane in chosen]
        return _two(code, element, vectors[0], vectors[1] if len(vectors) > 1 else None, picks)
    left, right = vectors[: len(vectors) // 2], vectors[len(vectors) // 2 :]
    picks = [
        at if source in left else at + len(chosen) if source in right else None
        for at, (source, _) in enumerate(chosen)
    ]
    first, second = (_merged(code, element, half, chosen) for half in (left, right))
    return _two(code, element, first, second, picks)
