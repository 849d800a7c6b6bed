"""Writes each section's figures into its place in docs/performance.md."""

import re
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
    place = re.compile(rf"(?<=<!-- {section} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    page, count = place.subn(lambda _: f"\n{text}\n\n", PAGE.read_text())
    assert count == 1, f"{PAGE.name} has no place for {section}"
    PAGE.write_text(page)
