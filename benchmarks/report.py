"""Writes each section's figures into its place in docs/performance.md."""

from collections.abc import Iterable
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"


def table(header: Iterable[object], rows: Iterable[Iterable[object]]) -> str:
    names = list(header)
    lines = [names, ["---"] * len(names), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def publish(section: str, text: str) -> None:
    """Replaces what stands between `<!-- section -->` and the next `<!-- end -->`."""
    print(f"\n## {section}\n\n{text}", flush=True)
    page, start = PAGE.read_text(), f"<!-- {section} -->\n"
    first = page.index(start) + len(start)
    PAGE.write_text(f"{page[:first]}\n{text}\n\n{page[page.index('<!-- end -->', first) :]}")
