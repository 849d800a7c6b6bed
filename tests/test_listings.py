"""The output shown after a block of these pages is what the block prints."""

import contextlib
import io
import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"
BLOCK = re.compile(r"^(```python\n(.*?)^```\n)(```text\n.*?^```\n)?", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("name", ["primitives.md", "errors-and-limits.md"])
def test_listings_are_current(name, request):
    page, namespace = (DOCS / name).read_text(), {}

    def refreshed(block):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(block[2], "rowsum.py", "exec"), namespace)
        lines = [line.removeprefix("    ") for line in printed.getvalue().splitlines()]
        return block[1] + ("\n".join(["```text", *lines, "```\n"]) if block[3] else "")

    current = BLOCK.sub(refreshed, page)
    if request.config.getoption("--refresh-golden"):
        (DOCS / name).write_text(current)
    assert current == (DOCS / name).read_text()
