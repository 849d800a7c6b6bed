"""Models of one node that sorts, selects or loops, through `run`, beside onnxruntime's."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx.parser

from benchmarks.jobs import OnnxPeers
from benchmarks.peers import Run, with_onnxruntime

Feed = dict[str, np.ndarray]


def _uniform(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).random(shape, "float32")


def _top(count: int, shape: str) -> str:
    return f"""(float[{shape}] x) => (float[{shape.replace("n", "k")}] y, int64[] at)
        <int64[1] k = {{{count}}}> {{ y, at = TopK(x, k) }}"""


def _suppression(limit: int, threshold: float) -> str:
    return f"""(float[1, 8400, 4] boxes, float[1, 80, 8400] scores) => (int64[n, 3] y)
        <int64[1] most = {{{limit}}}, float[1] overlap = {{0.5}}, float[1] least = {{{threshold}}}>
        {{ y = NonMaxSuppression(boxes, scores, most, overlap, least) }}"""


def _detections() -> Feed:
    corners, sizes = _uniform(2, 1, 8400, 2)
    boxes = np.concatenate([corners * 600, corners * 600 + sizes * 90 + 5], 2)
    return {"boxes": boxes, "scores": _uniform(1, 80, 8400)}


_NESTED = """(float[64] x) => (float[64] y) <int64 n = {256}> {
    y = Loop(n, "", x) <body = outer (int64 i, bool c, float[64] a) => (bool d, float[64] b) {
        d = Identity(c)
        b = Loop(n, "", a) <body = inner (int64 j, bool e, float[64] s) => (bool f, float[64] t) {
            f = Identity(e)
            u = Add(s, x)
            t = Tanh(u)
        }>
    }>
}"""

MODELS: dict[str, tuple[str, Callable[[], Feed]]] = {
    "a sort of 200,000": (_top(200_000, "n"), lambda: {"x": _uniform(200_000)}),
    "the top 100 of 10 million": (_top(100, "n"), lambda: {"x": _uniform(10**7)}),
    "the same, in rising order": (_top(100, "n"), lambda: {"x": np.sort(_uniform(10**7))}),
    "the top 5 of 256 rows of 1,000": (_top(5, "256, n"), lambda: {"x": _uniform(256, 1000)}),
    "NMS, 8,400 boxes in 80 classes, 100 each": (_suppression(100, 0.0), _detections),
    "the same, all over 0.95": (_suppression(2**62, 0.95), _detections),
    "Unique, 100,000 rows of 3": (
        "(float[100000, 3] x) => (float[n, 3] y) { y = Unique<axis = 0>(x) }",
        lambda: {"x": np.floor(_uniform(100_000, 3) * 40)},
    ),
    "NonZero, half of a million": (
        "(bool[1000, 1000] x) => (int64[2, n] y) { y = NonZero(x) }",
        lambda: {"x": _uniform(1000, 1000) < 0.5},
    ),
    "two nested Loops of 256 steps": (_NESTED, lambda: {"x": _uniform(64)}),
}


@dataclass(frozen=True)
class SmallModel(OnnxPeers):
    name: str
    sides = ("tedsl", "onnxruntime")

    def __str__(self) -> str:
        return self.name

    def in_onnx(self) -> tuple[bytes, Feed]:
        graph, feed = MODELS[self.name]
        model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> job {graph}')
        return model.SerializeToString(), feed()

    def check(self, side: str, result: np.ndarray) -> None:
        np.testing.assert_allclose(result, with_onnxruntime(1, *self.in_onnx())(), 1e-5)

    def tedsl(self, threads: int) -> Run:
        import tedsl

        tedsl.set_num_threads(threads)
        text, feed = self.in_onnx()
        model = tedsl.compile_onnx(onnx.ModelProto.FromString(text))
        return lambda: model.run(feed)["y"]
