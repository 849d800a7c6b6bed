"""Whole models from PyTorch's newer exporter. And the benchmarks' models, as libraries."""

import numpy as np
import pytest

import tedsl
from tedsl.cli import main
from tedsl.frontend.model.named import NamedKernel
from tests.frontend.graphs import reference

pytestmark = pytest.mark.slow

# The benchmarked models are dealt among this many tests.
SHARES = 10


def exported(name):
    from benchmarks.families import FAMILIES

    path, feed = FAMILIES[name](dynamo=True)
    return str(path), feed


def assert_agrees(model, path, feed):
    expected = reference(path, feed)
    for name, actual in model.run(feed).items():
        np.testing.assert_allclose(actual, expected[name], rtol=0, atol=1e-4 * np.ptp(actual))


@pytest.mark.parametrize("name", ["SqueezeNet", "Super-resolution", "LSTM"])
def test_a_family_agrees_with_onnxruntime(name):
    path, feed = exported(name)
    assert_agrees(tedsl.compile_onnx(path), path, feed)


@pytest.mark.parametrize("name", ["DistilBERT", "DistilGPT2"])
def test_one_kernel_of_a_transformer_serves_every_batch_and_length(name, rng):
    path, _ = exported(name)
    model = tedsl.compile_onnx(path)
    for shape in [(1, 1), (3, 37)]:
        ids = rng.integers(1000, 20_000, shape)
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        assert model.kernel(*feed.values()).shape[:2] == shape
        assert_agrees(model, path, feed)


def benchmarked():
    from benchmarks.comparisons import COMPARISONS

    return [job for name in ("networks", "families", "quantised") for job in COMPARISONS[name]]


@pytest.mark.parametrize("share", range(SHARES))
def test_every_benchmarked_model_is_exported_and_runs_from_its_library(share, tmp_path):
    for job in benchmarked()[share::SHARES]:
        path, feed = job.in_onnx()
        shapes = " ".join(
            f"{name}:{[*array.shape]}".replace(" ", "") for name, array in feed.items()
        )
        library = tmp_path / "model.so"
        assert not main(["compile", path, "--output", str(library), "--input-shapes", shapes])
        job.check("tedsl", next(iter(NamedKernel.load(library).run(feed).values())))
