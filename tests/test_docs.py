"""The pages' links lead somewhere, the reference is whole, and the site builds."""

import ast
import importlib
import re
from collections import Counter

import pytest
from support import ROOT, Launch
from support.pages import PAGES, blocks, prose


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


def test_the_readme_lists_every_page():
    listed = {path for path, _ in links(ROOT / "README.md")}
    assert set(PAGES) - listed == {ROOT / "README.md"}


def test_the_readmes_stall_report_is_the_one_that_the_tutorial_gets():
    [report] = [each.text for each in blocks(ROOT / "README.md") if "is stalled" in each.text]
    assert any(report in each.output for each in blocks(ROOT / "docs/tutorial.md"))


def test_the_guides_python_parses():
    for page in (each for each in PAGES if each.parent.name != "api"):
        for block in blocks(page):
            if block.language == "python":
                ast.parse(block.text, page.name)


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "tensorflow", "keras", "jax"])
def test_the_reference_has_every_public_function_and_class(framework):
    module = importlib.import_module(f"horovod.{framework}")
    names = {name for name in module.__all__ if callable(getattr(module, name))}
    pages = [ROOT / f"docs/reference/api/{name}.md" for name in ("horovod", module.__name__)]
    text = "".join(page.read_text() for page in pages)
    assert names
    assert not [name for name in names if not re.search(rf"`(\w+\.)?{name}`", text)]


@pytest.mark.slow
def test_the_site_builds_and_can_be_searched(tmp_path):
    with Launch([ROOT / "scripts/docs", tmp_path]) as build:
        build.finish(280).check()
    assert 'href="docs/tutorial.html"' in (tmp_path / "index.html").read_text()
    assert "straggler" in (tmp_path / "searchindex.js").read_text()


def test_the_files_that_the_architecture_names_exist():
    named = re.findall(r"`(\w+/[\w/]*\.\w+)`", prose(ROOT / "docs/architecture.md"))
    assert named
    assert not [
        name for name in named if not any((r / name).exists() for r in (ROOT, ROOT / "python"))
    ]
