"""The pages of the manual, and the blocks of code in them."""

import re
from dataclasses import dataclass

from . import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
_BLOCK = re.compile(
    r"""^(?:<!--\ test:\ (?P<note>[^\n]*)\ -->\n)?
    ```(?P<language>\w*)(?:\ title="(?P<file>[^"]*)")?\n(?P<text>.*?)^```\n
    (?:\n```text\n(?P<output>.*?)^```\n)?""",
    re.MULTILINE | re.DOTALL | re.VERBOSE,
)


@dataclass
class Block:
    #: From a comment `<!-- test: NOTE -->` on the line before.
    note: str
    language: str
    #: The name under which the reader is to save it.
    file: str
    text: str
    #: A block of the language `text` that follows straight after.
    output: str


def blocks(page):
    return [Block(**found.groupdict("")) for found in _BLOCK.finditer(page.read_text())]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
