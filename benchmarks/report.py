"""Writes each section's figures into its place in docs/performance.md."""

import re
from collections.abc import Iterable
from pathlib import Path

import tedsl

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"


def table(header: Iterable[object], rows: Iterable[Iterable[object]]) -> str:
    names = list(header)
    lines = [names, ["---"] * len(names), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def _around(section: str) -> tuple[str, str, str]:
    """The page before, between and after `<!-- section -->` and the next `<!-- end -->`."""
    page, start = PAGE.read_text(), f"<!-- {section} -->\n"
    first = page.index(start) + len(start)
    last = page.index("<!-- end -->", first)
    return page[:first], page[first:last], page[last:]


def publish(section: str, text: str) -> None:
    print(f"\n## {section}\n\n{text}", flush=True)
    before, _, after = _around(section)
    host = f"On `{tedsl.Target('llvm').mcpu}`."
    PAGE.write_text(f"{before}\n{text}\n\n{host}\n\n{after}")


def published_means(section: str) -> dict[int, float]:
    """A comparison's mean speed-up for each number of threads, as the page has it."""
    text = _around(section)[1]
    threads, means = re.findall(r"speed-up \((\d+)T", text), re.findall(r"\*\*([\d.]+)x", text)
    return dict(zip(map(int, threads), map(float, means), strict=True))
