"""Sphinx's settings for the site that scripts/docs builds. Its source folder is the checkout."""

from __future__ import annotations

import re
from typing import Any

project = html_title = "hvdrun"
extensions = ["myst_parser"]
root_doc = "README"
include_patterns = ["*.md", "docs/**.md"]
myst_heading_anchors = 4
smartquotes = False
html_theme = "furo"
html_show_copyright = False
highlight_language = "text"


def add_navigation(_: Any, name: str, source: list[str]) -> None:
    """Each row of the README's table of pages becomes a section of the sidebar."""
    if name != root_doc:
        return
    table = source[0].partition("## Documentation")[2]
    for caption, cell in re.findall(r"^\| ([^|]+) \| (\[.*) \|$", table, re.MULTILINE):
        pages = "\n".join(re.findall(r"\]\((\S+)\.md\)", cell))
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{pages}\n```\n"


def setup(app: Any) -> None:
    app.connect("source-read", add_navigation)
