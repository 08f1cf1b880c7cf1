"""The manual's pages, and the examples in them."""

import re
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
PAGES = {page.name: page for page in [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]}

_BLOCK = re.compile(r"^```(\w*)\n((?s:.*?))^```|(?<=\n\n)((?:    .*\n)+)", re.MULTILINE)
# A command goes on after a backslash, and until the end of a here-document.
_CONTINUED = re.compile(r"\\\Z|<<(\w+)\b(?!.*^\1\Z)", re.DOTALL | re.MULTILINE)


@dataclass
class Example:
    command: str
    shown: list[str] = field(default_factory=list)  # The lines of output that the page shows.


def prose(page):
    return _BLOCK.sub("", PAGES[page].read_text())


def blocks(page, *languages):
    """An indented block counts as `sh`."""
    found = _BLOCK.findall(PAGES[page].read_text())
    return [
        fenced or textwrap.dedent(indented)
        for language, fenced, indented in found
        if (language or "sh") in languages
    ]


def examples(page):
    found = []
    for block in blocks(page, "sh", "bash", "console"):
        for line in block.splitlines():
            if found and _CONTINUED.search(found[-1].command):
                found[-1].command += f"\n{line}"
            elif block.startswith("$ ") and not line.startswith("$ "):
                found[-1].shown.append(line)
            elif line and not line.startswith("#"):
                found.append(Example(line.removeprefix("$ ")))
    return found


def is_as_shown(output, shown):
    """`…` stands for any text in a line, and on a line of its own for any lines. Columns may be any width."""
    lines = [" ".join(line.split()) for line in shown]
    pattern = "".join(
        r"(?:.*\n)*" if line == "…" else ".*".join(map(re.escape, line.split("…"))) + r"\n" for line in lines
    )
    return bool(re.fullmatch(pattern, "".join(" ".join(line.split()) + "\n" for line in output.splitlines())))
