"""The pages' links lead somewhere, and a reader of the README can find every page."""

import re
from collections import Counter

from support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def links(page):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """As GitHub makes them. It numbers the repeats of a heading."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    slugs = Counter(re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings)
    return {f"{slug}-{n}" if n else slug for slug, count in slugs.items() for n in range(count)}


def test_every_link_and_anchor_resolves():
    broken = [
        f"{page.name}: {path}#{anchor}"
        for page in PAGES
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken


def test_every_page_can_be_reached_from_the_readme():
    unseen, waiting = set(PAGES), [ROOT / "README.md"]
    while waiting:
        if (page := waiting.pop()) in unseen:
            unseen.remove(page)
            waiting += [path for path, _ in links(page)]
    assert not unseen


def test_the_files_that_the_architecture_names_exist():
    named = re.findall(r"`(\w+/[\w/]*\.\w+)`", prose(ROOT / "docs/architecture.md"))
    assert named
    assert not [
        name for name in named if not any((r / name).exists() for r in (ROOT, ROOT / "python"))
    ]
