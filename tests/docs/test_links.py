import re

import pytest

from tests.docs.pages import DOC_PAGES, READMES, ROOT, read_prose


def get_anchors(page):
    headings = re.findall(r"^#+ (.+)$", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_valid_link(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in get_anchors(target))


@pytest.mark.parametrize(
    "page", [*READMES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *DOC_PAGES], ids=lambda page: page.name
)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", read_prose(page))
    assert [link for link in links if not is_valid_link(page, link)] == []
