"""Reads the manual's pages and the examples in them."""

import re

from harness import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page, *languages):
    return [text for language, text in BLOCK.findall(page.read_text()) if language in languages]


def excerpt(page, start):
    (text,) = [text for text in blocks(ROOT / page, "text") if text.startswith(start)]
    return text


def write_algorithm_files(directory):
    """The good file and the flawed one that docs/algorithms.md names."""
    ring = (ROOT / "examples/algorithms/allreduce-ring.xml").read_text()
    (directory / "ring.xml").write_text(ring)
    (directory / "edited.xml").write_text(ring.replace('type="rrcs"', 'type="rcs"', 1))
