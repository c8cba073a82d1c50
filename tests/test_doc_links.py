"""What the manual points at exists: pages, headings, and the code that the architecture names."""

import re

import pytest

from tests.helpers.jobs import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
ARCHITECTURE = (ROOT / "docs/architecture.md").read_text()


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_a_file_and_a_heading(page):
    links = re.findall(r"\]\((?!https?:)([^) ]+)\)", prose_of(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_the_architecture_names_files_that_exist():
    paths = re.findall(r"`((?:\w+/)+\w+(?:/|\.py|\.cc|\.h))`", ARCHITECTURE)
    assert len(paths) > 50
    missing = [path for path in paths if not ((ROOT / "hvdtrain" / path).exists() or (ROOT / path).exists())]
    assert missing == []


def test_the_architecture_names_the_file_that_defines_a_function():
    in_calls = re.findall(r"^ *([\w.]+) +(\w+/[\w/]+\.py) ", ARCHITECTURE, re.MULTILINE)
    in_prose = re.findall(r"`([\w.]+)`\s+(?:in\s+|\()`(\w+/[\w/]+\.py)`", ARCHITECTURE)
    assert len(in_calls) > 15 and len(in_prose) > 15
    for name, path in in_calls + in_prose:
        source = (ROOT / ("" if path.startswith("tests/") else "hvdtrain") / path).read_text()
        for part in name.split("."):
            assert re.search(rf"(def |class |^){part}\b", source, re.MULTILINE), (name, path)
