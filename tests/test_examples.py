"""Runs every example and every Python block of the manual. Each checks its own results."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def run(script, directory):
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    result = subprocess.run(
        [sys.executable, str(script)],
        cwd=directory,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr


def examples():
    for path in sorted(ROOT.glob("examples/*.py")):
        is_networked = path.read_text().startswith("# needs: network")
        yield pytest.param(path, id=path.name, marks=[pytest.mark.slow] if is_networked else [])


def pages():
    paths = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
    return [pytest.param(path, id=path.name) for path in paths]


@pytest.mark.parametrize("path", list(examples()))
def test_example_runs(path, tmp_path):
    run(path, tmp_path)


@pytest.mark.parametrize(
    "path", [page for page in pages() if PYTHON_BLOCK.search(page.values[0].read_text())]
)
def test_code_in_the_manual_runs(path, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(PYTHON_BLOCK.findall(path.read_text())))
    run(script, tmp_path)


@pytest.mark.parametrize("path", pages())
def test_links_in_the_manual_lead_somewhere(path):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", path.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [each for each in targets if not (path.parent / each).exists()] == []
