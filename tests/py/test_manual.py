"""Every snippet in the manual runs, and every link leads somewhere. test_tutorial.py has the tutorial."""

import re
import sys

import pytest

from distribution import TOOLS
from engines import needs
from snippets import PAGES, snippets
from support import ROOT, Peer, run

pytestmark = pytest.mark.host_only


@pytest.fixture(scope="module")
def interpreter():
    """One for all the pages, since torch is slow to import."""
    peer = Peer()
    yield peer
    peer.kill()


def stripped_lines(text):
    return "".join(f"\n{line.strip()}" for line in text.splitlines()) + "\n"


@needs("torch")
@pytest.mark.parametrize("page", [p for p in PAGES if snippets(p) and p.stem != "tutorial"], ids=lambda p: p.name)
def test_snippets_run(page, interpreter, tmp_path):
    interpreter("os.chdir(folder); scope = {'__name__': 'page'}", folder=tmp_path)
    for snippet in snippets(page):
        if snippet.is_excerpt:  # of a file that has a test of its own
            assert stripped_lines(snippet.body) in stripped_lines((ROOT / snippet.label).read_text())
        elif snippet.is_file:
            (tmp_path / snippet.label).write_text(snippet.text)
            printed = run(sys.executable, snippet.label, cwd=tmp_path).stdout.strip()
            assert printed and printed in page.read_text()
        elif snippet.language == "python":
            interpreter("exec(text, scope)", text=snippet.text)
        else:
            assert snippet.language == "sh"
            run("bash", "-ec", snippet.text, cwd=tmp_path, env=TOOLS)


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES if f"({page.relative_to(ROOT)})" not in readme] == ["README.md"]
