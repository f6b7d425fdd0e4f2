"""The fenced blocks of the manual. CONTRIBUTING.md says what each kind has to be."""

import re
from typing import NamedTuple

from support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


class Snippet(NamedTuple):
    language: str
    text: str

    @property
    def label(self):
        """The comment on its first line, if there is one."""
        return match[1] if (match := re.match(r"(?:#|//) (.*)\n", self.text)) else ""

    @property
    def body(self):
        return self.text.partition("\n")[2] if self.label else self.text

    @property
    def is_excerpt(self):
        return bool(re.fullmatch(r"\S+/\S+\.\w+", self.label))

    @property
    def is_file(self):
        return bool(re.fullmatch(r"\w+\.py", self.label))


def snippets(page):
    """All but those that show output or data."""
    found = re.findall(r"^ *```(\w*)\n(.*?)^ *```$", page.read_text(), re.MULTILINE | re.DOTALL)
    return [Snippet(*block) for block in found if block[0] not in ("text", "json")]
