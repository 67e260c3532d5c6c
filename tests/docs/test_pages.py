"""The manual's code runs, and its links lead somewhere."""

import os
import re
import subprocess
import sys

import pytest

from tests.docs.test_guides import GUIDES
from tests.support.servers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ALL_PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])

# A page's blocks run in order, in one module. Tests among them are run too.
RUN_TESTS = """
import pytest, sys
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "page.py"]))
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "python") and p not in GUIDES], ids=lambda p: p.name
)
def test_a_pages_python_runs(page, tmp_path):
    code = "\n\n".join(blocks(page, "python"))
    (tmp_path / "page.py").write_text(code)
    if rules := blocks(page, "toml"):
        (tmp_path / "guardrail.toml").write_text(rules[0])
    command = ["-c", RUN_TESTS] if "def test_" in code else ["page.py"]
    done = subprocess.run(
        [sys.executable, *command],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_readmes_rules_guard_its_app():
    from starlette.testclient import TestClient

    names = {"__name__": __name__}
    exec("\n".join(blocks(ROOT / "README.md", "python")), names)
    client = TestClient(names["app"])
    assert [client.post("/login").status_code for _ in range(6)] == [404] * 5 + [429]


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
