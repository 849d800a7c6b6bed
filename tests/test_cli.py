"""The `tedsl` command."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import tedsl
from tedsl.cli import main
from tests.frontend.graphs import Graph, assert_same, reference
from tests.support import AARCH64

SHAPES = ["--input-shapes", "in/put:0:[2, 8, 6, 6]"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a model, its library, and inputs for it."""
    folder, g = tmp_path_factory.mktemp("cli"), Graph()
    x = g.input("in/put:0", ["batch", 8, 6, 6])
    for _ in range(2):
        x = g.Relu(g.Conv(x, g.weight(8, 8, 1, 1)))
    model = g.model(g.Gemm(g.Flatten(x), g.weight(288, 4), output="file"))
    onnx.save(model, folder / "m.onnx")
    np.savez(folder / "in.npz", **{"in/put:0": g.weight(2, 8, 6, 6)})
    assert main(["compile", str(folder / "m.onnx"), "-o", str(folder / "m.so"), *SHAPES]) == 0
    return folder


@pytest.fixture(autouse=True)
def inside(folder, monkeypatch):
    monkeypatch.chdir(folder)


def assert_right(path):
    assert_same(dict(np.load(path)), reference("m.onnx", dict(np.load("in.npz"))))


def test_a_library_runs_without_onnx(tmp_path, pytestconfig, folder):
    script = (
        "import runpy, sys; sys.modules['onnx'] = None; runpy.run_module('tedsl', None, '__main__')"
    )
    arguments = ["run", folder / "m.so", "--inputs", folder / "in.npz", "--output", tmp_path / "o"]
    command = [sys.executable, "-c", script]
    subprocess.run([*command, *arguments], check=True, cwd=pytestconfig.rootpath)
    assert_right(tmp_path / "o")
    arguments = ["compile", folder / "m.onnx", "-o", tmp_path / "m.so"]
    refused = subprocess.run([*command, *arguments], capture_output=True, cwd=pytestconfig.rootpath)
    assert refused.returncode == 1
    assert b'pip install ".[onnx]"' in refused.stderr


def test_run_prints_times_for_the_whole_and_for_each_layer(capsys):
    assert main(["run", "m.so", "-i", "in.npz", "--print-time", "--profile", "--repeat", "2"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert "median (ms)" in lines[0]
    assert {"/Conv_0", "/Conv_2", "/Gemm_5", "total"} <= {line.split()[-1] for line in lines[3:]}


def test_compile_crosses_to_arm(tmp_path):
    flags = ["--target", AARCH64, "--module-name", "net", *SHAPES]
    assert main(["compile", "m.onnx", "--output", str(tmp_path / "arm.so"), *flags]) == 0
    elf_machine_aarch64 = 183
    assert (tmp_path / "arm.so").read_bytes()[18] == elf_machine_aarch64
    assert "int net(" in (tmp_path / "arm.h").read_text()


def test_explain_writes_a_page_with_the_nodes_names(tmp_path):
    assert main(["explain", "m.onnx", "--output", str(tmp_path / "m.html"), *SHAPES]) == 0
    assert "Conv_2" in (tmp_path / "m.html").read_text()


@pytest.mark.parametrize("command", ["compile", "explain", "tune"])
def test_a_models_external_weights_are_never_written_over(command, tmp_path, capsys):
    path, weights = tmp_path / "m.onnx", tmp_path / "m.data"
    onnx.save(onnx.load("m.onnx"), path, save_as_external_data=True, location="m.data")
    before = weights.read_bytes()
    assert main([command, str(path), "-o", str(weights), *SHAPES]) == 1
    assert "also an input" in capsys.readouterr().err
    assert weights.read_bytes() == before


def test_repeat_alone_says_that_it_has_no_effect(capsys):
    assert main(["run", "m.so", "-i", "in.npz", "--repeat", "3"]) == 0
    assert "--repeat has no effect" in capsys.readouterr().err


def tune_and_check(tmp_path, capsys, *flags):
    records, library = str(tmp_path / "records.jsonl"), str(tmp_path / "m.so")
    assert main(["tune", "m.onnx", "--output", records, "--trials", "1", *SHAPES, *flags]) == 0
    tuned = {line.split()[-1] for line in capsys.readouterr().out.splitlines()}
    assert tuned == {"/Conv_0", "/Gemm_5"}
    with open(records) as file:
        assert len({json.loads(line)["workload"] for line in file}) == 2
    assert main(["compile", "m.onnx", "-o", library, "--tuning-records", records, *SHAPES]) == 0
    assert main(["run", library, "-i", "in.npz", "-o", str(tmp_path / "out.npz")]) == 0
    assert_right(tmp_path / "out.npz")


@pytest.mark.slow
def test_tune_takes_each_distinct_layer_once(tmp_path, capsys):
    tune_and_check(tmp_path, capsys)
    # Whatever was recorded for the layer alone is what the whole network uses.
    records = tmp_path / "records.jsonl"
    records.write_text(records.read_text().replace('"direct"', '"spatial_pack"'))
    model = tedsl.compile_onnx("m.onnx", None, {"in/put:0": [2, 8, 6, 6]}, records)
    assert "/Conv_2.kernel_vec" in model.visualize_ir()[0].text


@pytest.mark.slow
def test_tune_measures_on_a_dask_cluster(tmp_path, capsys):
    from distributed import LocalCluster

    with LocalCluster(n_workers=1, threads_per_worker=1, dashboard_address=None) as cluster:
        tune_and_check(tmp_path, capsys, "--scheduler", cluster.scheduler_address)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("tune m.onnx -o out", "is not fixed"),
        ("compile m.onnx -o out --module-name int", "keyword"),
        ("compile m.onnx -o out --input-shapes in/put:0:[99999999999999999999,8,6,6]", "in/put"),
        (f"compile m.onnx -o {'x' * 300}.so", "too long"),
        (f"compile {'x' * 300}.onnx -o m.so", "too long"),
        (f"run m.so -i {'x' * 300}.npz -o in.npz", "too long"),
        ("run m.so -i encrypted.npz -o out", "encrypted"),
        ("compile absent.onnx -o out", "No such file"),
        ("compile in.npz -o out", "not an ONNX model"),
        ("compile m.onnx -o absent/out", "cannot write"),
        ("compile m.onnx -o m.onnx", "also an input"),
        ("compile m.onnx -o out --target cuda", "cuda"),
        ("run m.onnx -i in.npz -o out", "tedsl compile"),
        ("run in.npz -i in.npz -o out", "cannot load"),
        ("run m.so -i m.onnx -o out", "not an .npz file"),
        ("run m.so -i misnamed.npz -o out", "did you mean `in/put:0`"),
        ("run m.so -i doubles.npz -o out", "float64"),
    ],
)
def test_a_mistake_gets_a_message_and_writes_nothing(line, message, folder, capsys):
    np.savez("misnamed.npz", **{"input:0": np.zeros((2, 8, 6, 6), "float32")})
    np.savez("doubles.npz", **{"in/put:0": np.zeros((2, 8, 6, 6))})
    archive = bytearray((folder / "in.npz").read_bytes())
    archive[archive.rindex(b"PK\1\2") + 8] |= 1
    (folder / "encrypted.npz").write_bytes(archive)
    before = {each: each.read_bytes() for each in folder.iterdir()}
    assert main(line.split()) == 1
    assert message in capsys.readouterr().err
    assert {each: each.read_bytes() for each in folder.iterdir()} == before


@pytest.mark.parametrize("shapes", ["x", "x:[1,2n]", "x:[1] y", "x:[-2] y:[2]", "x:[1,,2]"])
def test_malformed_shapes_show_the_right_form(shapes, capsys):
    with pytest.raises(SystemExit):
        main(["compile", "m.onnx", "-o", "out", "--input-shapes", shapes])
    assert "x:[1,3,224,224]" in capsys.readouterr().err


@pytest.mark.linux
def test_run_emulates_an_arm_library_and_trims_the_padding_of_format_2(tmp_path):
    """The sample is NonZero of six floats, for AArch64 Linux. Never refresh it."""
    library = Path(__file__).parent / "driver" / "format_2_padded.so"
    np.savez(tmp_path / "x.npz", x=np.array([0, 1, 0, 2, 3, 0], "float32"))
    files = ["--inputs", str(tmp_path / "x.npz"), "--output", str(tmp_path / "y.npz")]
    assert main(["run", str(library), *files]) == 0
    assert {name: x.tolist() for name, x in np.load(tmp_path / "y.npz").items()} == {
        "y": [[1, 3, 4]]
    }
