"""Reads the manual's pages."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / f"{name}.md" for name in ("README", "CONTRIBUTING", "CHANGELOG")]
PAGES += sorted((ROOT / "docs").glob("*.md"))


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def without_figures(text):
    """They depend on the processor, as the norm that comes closest to its limit does."""
    return " ".join(re.sub(r"\d[\d.e+-]*\d|2-norm|max norm", "", text).split())
