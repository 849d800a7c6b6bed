"""What is public stays so. `public_surface.txt` may gain names and optional parameters, no more."""

from pathlib import Path

import pytest

from tests.api_reference import RECEIVED, described, members, modules, page

TESTS = Path(__file__).parent


def surface():
    owners = [(each, each.__all__) for each in modules()] + [(x, members(x)) for x in RECEIVED]
    return "".join(
        described(f"{owner.__name__}.{name}", getattr(owner, name)) + "\n"
        for owner, names in owners
        for name in names
    )


@pytest.mark.parametrize(
    ("path", "text"),
    [(TESTS / "public_surface.txt", surface), (TESTS.parent / "docs" / "api.md", page)],
    ids=["listing", "reference"],
)
def test_the_public_names_are_the_listed_ones(path, text, request):
    if request.config.getoption("--refresh-golden"):
        path.write_text(text())
    assert text() == path.read_text()
