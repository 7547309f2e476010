import re

import pytest

from tests.deployed import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


@pytest.mark.parametrize("page", ["architecture.md", "reference/kernels.md"])
def test_every_source_path_that_a_page_on_the_code_names_exists(page):
    folders = (ROOT / name for name in ("models", "service", "tests"))
    files = [f"/{path.relative_to(ROOT)}" for folder in folders for path in folder.rglob("*.py")]
    named = re.findall(r"[\w/]+\.py\b|[\w/]*\w/(?=[`\s,])", (ROOT / "docs" / page).read_text())
    assert named
    assert [name for name in named if not any(f"/{name}" in file for file in files)] == []
