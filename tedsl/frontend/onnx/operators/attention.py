"""onnxruntime's attention operators, as its CPU kernels define them."""

import math
from collections.abc import Callable
from typing import Any

from tedsl import te
from tedsl.errors import ModelError
from tedsl.frontend.graph.values import Value, as_tensor, as_value
from tedsl.frontend.onnx.node import Node
from tedsl.frontend.onnx.operators.fused import typed_as
from tedsl.frontend.onnx.operators.movement import appended
from tedsl.ops.attention import attended, heads_of, merged, rotated
from tedsl.ops.declaring.axes import replaced
from tedsl.ops.declaring.broadcasting import broadcast_read, conformed
from tedsl.ops.declaring.requirements import fixed, require
from tedsl.ops.declaring.sizes import Size, larger, product, same
from tedsl.te import Tensor


def _depth(x: Tensor, heads: int) -> int:
    require(x.ndim, "eq", 3, "its query must be (batch, length, width)")
    width = fixed(x.shape[2], "its width")
    require(width % heads, "eq", 0, f"{heads} heads do not divide a width of {width}")
    return width // heads


def _scale(node: Node, depth: int) -> float:
    return node.attributes.get("scale") or 1 / math.sqrt(depth)


def _refuse(node: Node, inputs: dict[int, str]) -> None:
    for name in (name for at, name in inputs.items() if node.optional(at) is not None):
        raise ModelError(f"tedsl does not support its input {name}", "export the model without it")


def _positions(ids: Tensor) -> Callable[[Any, Any], Any]:
    """One for each token, or else that of the first."""
    return (
        (lambda b, s: broadcast_read(ids, (b, s)))
        if ids.ndim == 2
        else lambda _, s: broadcast_read(ids, (0,)) + s
    )


def rotary_embedding(node: Node) -> Value:
    x, ids, cos, sin = map(node.tensor, range(4))
    heads, get = node.attributes.get("num_heads"), node.attributes.get
    half = (get("rotary_embedding_dim") or 2 * fixed(cos.shape[1], "its tables' width")) // 2
    if x.ndim == 3:
        depth = _depth(x, heads) if heads else 2 * half
        x = heads_of(x, fixed(x.shape[2], "its width") // depth, depth)
    result = rotated(x, cos[:, :half], sin[:, :half], _positions(ids), bool(get("interleaved")))
    return merged(result) if node.value(0).ndim == 3 else result


def group_query_attention(node: Node) -> tuple[Value, ...]:
    """`seqlens_k` has the position of each row's last token. Padding follows a first prompt."""
    _refuse(node, {12: "k_scale", 13: "v_scale", 14: "q_norm_weight", 15: "k_norm_weight"})
    get, x, lasts = node.attributes.get, node.tensor(0), node.tensor(5)
    counts = node.attributes["num_heads"], *[node.attributes["kv_num_heads"]] * 2
    require(counts[0] % counts[1], "eq", 0, "its heads must share their keys evenly")
    is_packed = node.optional(1) is None
    depth, (batch, length) = _depth(x, sum(counts) if is_packed else counts[0]), x.shape[:2]
    sources = (
        x if is_packed else conformed(node.tensor(at), (batch, length, n * depth), "an input")
        for at, n in enumerate(counts)
    )
    q, k, v = (
        heads_of(each, counts[at], depth, is_packed * sum(counts[:at]) * depth)
        for at, each in enumerate(sources)
    )
    total, ids = node.size(6), node.optional_tensor(9)
    require(product(lasts.shape), "eq", batch, "it needs a length for each row of the batch")
    require(length, "le", total, "its total length must count the new tokens")
    last = lambda b: lasts(b, *[0] * (lasts.ndim - 1))
    # The check is on a read of this, as in a scatter.
    allowed = te.compute((total - length + 1,), lambda i: i, "starts")
    first = lambda b: te.if_then_else(
        te.const(total).equal(length), 0, allowed[last(b) + 1 - length]
    )
    starts = te.compute((batch,), first, "start")
    if get("do_rotary"):
        position = (lambda b, s: starts[b] + s) if ids is None else _positions(ids)
        tables = node.tensor(7), node.tensor(8)
        q, k = (
            rotated(each, *tables, position, bool(get("rotary_interleaved"))) for each in (q, k)
        )
    keys, values = (_with_past(node, at, new, starts, total) for at, new in ((3, k), (4, v)))
    cap, window, bias = get("softcap"), get("local_window_size", -1), node.optional_tensor(10)

    def adjusted(score: Any, b: Any, h: Any, s: Any, t: Any) -> Any:
        score = score * _scale(node, depth)
        score = te.tanh(score / cap) * cap if cap else score
        score = score if bias is None else score + broadcast_read(bias, (b, h, s, t))
        is_near = t > starts[b] + s - window if window >= 0 else True
        return te.if_then_else(te.all(t <= starts[b] + s, t <= last(b), is_near), score, -math.inf)

    sink = node.optional_tensor(11) or ((lambda _: 0.0) if get("smooth_softmax", -1) == 1 else None)
    return merged(attended(q, keys, values, adjusted, total, True, sink)), keys, values


def _with_past(node: Node, position: int, new: Tensor, starts: Tensor, total: Size) -> Tensor:
    """The past up to each row's start, then the new tokens, and then zeros."""
    past = node.optional_tensor(position)
    size = total if past is None else larger(past.shape[2], total)
    step = lambda b, t: t - starts[b]
    is_new = lambda b, t: te.all(step(b, t) >= 0, step(b, t) < new.shape[2])
    fresh = lambda b, h, t, d: new[b, h, te.min(te.max(step(b, t), 0), new.shape[2] - 1), d]
    if (cache := node.scope.region.host.cache_of(past, 2)) is not None:
        require(
            total, "eq", cache.length + new.shape[2], "its total length must count the session's"
        )
        return cache.extended(total, lambda b, h, t, d: is_new(b, t), fresh)

    def element(b: Any, h: Any, t: Any, d: Any) -> Any:
        old = (
            0.0
            if past is None
            else te.if_then_else(te.all(t < past.shape[2], step(b, t) < 0), past[b, h, t, d], 0)
        )
        return te.if_then_else(is_new(b, t), fresh(b, h, t, d), old)

    return te.compute(replaced(new.shape, 2, size), element, "present")


def _masked_attention(
    node: Node, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None
) -> Tensor:
    """A mask has a length for each row, or a flag for each key, or one for each query and key."""
    penalty, is_causal = (
        node.attributes.get("mask_filter_value", -10000.0),
        node.attributes.get("unidirectional"),
    )
    if mask is not None and (
        mask.ndim > 3 or (mask.ndim == 1 and not same(mask.shape[0], q.shape[0]))
    ):
        require(mask.ndim, "eq", 1, "its mask has too many dimensions")
        require(mask.shape[0], "eq", q.shape[0], "its mask must have one length for each row")

    def adjusted(score: Any, b: Any, h: Any, s: Any, t: Any) -> Any:
        score = score * _scale(node, q.shape[3])
        score = score if bias is None else score + broadcast_read(bias, (b, h, s, t))
        if mask is None:
            return score
        is_seen = (
            t < mask[b]
            if mask.ndim == 1
            else broadcast_read(mask, (b, s, t) if mask.ndim == 3 else (b, t)) > 0
        )
        return score + te.if_then_else(is_seen, 0.0, penalty)

    return merged(attended(q, k, v, adjusted, k.shape[2], bool(is_causal)))


def multi_head_attention(node: Node) -> tuple[Value, ...]:
    _refuse(node, {8: "past_sequence_length", 9: "cache_indirection"})
    heads, bias, start, parts = node.attributes["num_heads"], node.optional_tensor(3), 0, []
    for x in map(node.tensor, range(3)):
        # Keys and values that come in heads already have their bias.
        if x.ndim != 4:
            depth = _depth(x, heads)
            x = heads_of(x if bias is None else x + bias[start : start + x.shape[2]], heads, depth)
        start += heads * x.shape[3]
        parts.append(x)
    q, k, v = parts
    if node.optional(6) is not None:
        k, v = (as_tensor(appended(node, [node.value(at), new], 2)) for at, new in ((6, k), (7, v)))
    return _masked_attention(node, q, k, v, node.optional_tensor(4), node.optional_tensor(5)), k, v


def attention(node: Node) -> tuple[Value, ...]:
    """With the product that makes its queries, keys and values."""
    _refuse(node, {6: "past_sequence_length"})
    if node.attributes.get("do_rotary"):
        raise ModelError("tedsl does not support its do_rotary", "export the model without it")
    heads, past = node.attributes["num_heads"], node.optional_tensor(4)
    x = as_tensor(as_value(node.apply("MatMul", node.value(0), node.value(1))))
    x = x if node.optional(2) is None else x + node.tensor(2)
    widths = node.attributes.get("qkv_hidden_sizes") or [_depth(x, 3)] * 3
    q, k, v = (heads_of(x, heads, n // heads, sum(widths[:at])) for at, n in enumerate(widths))
    if past is not None:
        k, v = (as_tensor(appended(node, [past[at, ...], new], 2)) for at, new in enumerate((k, v)))
    both = lambda at, *i: te.if_then_else(at.equal(0), k(*i), v(*i))
    result = _masked_attention(node, q, k, v, node.optional_tensor(3), node.optional_tensor(5))
    return result, te.compute((2, *k.shape), both, "present")


CONTRIBUTED = {
    "Attention": typed_as(0, attention),
    "GroupQueryAttention": typed_as(0, group_query_attention),
    "MultiHeadAttention": typed_as(0, multi_head_attention),
    "RotaryEmbedding": typed_as(0, rotary_embedding),
}
