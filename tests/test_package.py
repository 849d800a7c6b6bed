import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def python(*arguments, executable=sys.executable, cwd=ROOT):
    result = subprocess.run([executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_lower_is_the_function_whatever_was_imported_first():
    code = "from tedsl.lower.pipeline import lower; import tedsl; print(tedsl.lower is lower)"
    assert python("-c", code).strip() == "True"


def test_building_a_kernel_imports_neither_sympy_nor_an_extra():
    code = """
import sys, tedsl
from tedsl import te
A = te.placeholder((4,)); B = te.compute((4,), lambda i: A[i] + 1)
tedsl.build(te.create_schedule(B.op), [A, B])
print([name for name in ("sympy", "onnx", "optuna", "unicorn", "elftools") if name in sys.modules])
"""
    assert python("-c", code).strip() == "[]"


@pytest.mark.slow
@pytest.mark.needs("git")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_example_runs_when_installed_outside_the_checkout(source, tmp_path):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path / "clone"], check=True)
        python("-m", "build", "--wheel", "--outdir", tmp_path, tmp_path / "clone", cwd=tmp_path)
        (requirement,) = tmp_path.glob("tedsl-*-py3-none-any.whl")
        tops = {name.split("/")[0] for name in zipfile.ZipFile(requirement).namelist()}
        assert {top.split("-")[0] for top in tops} == {"tedsl"}
    python("-m", "venv", tmp_path / "env")
    installed = {"executable": tmp_path / "env/bin/python", "cwd": tmp_path}
    python("-m", "pip", "install", "--quiet", requirement, **installed)
    example = shutil.copy(ROOT / "examples/spatial_pack_conv.py", tmp_path)
    assert "the machine's limit" in python(example, **installed)
