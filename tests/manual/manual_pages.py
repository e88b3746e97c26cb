"""Reading the code blocks of the README and the manual."""

import re
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SHELLS = ("", "sh", "bash", "shell", "console")
CALL = re.compile(r"(?:(?:^|[|(;&])\s*(?:\w+=\S*\s+)*|\s-m\s+)raytrain(?![\w./-])")
SYNOPSIS = re.compile(r"\s\[(?:-|key=)")


@dataclass
class Shown:
    """A command that calls raytrain."""

    line: str
    exports: list[str]
    """The `export` lines before it in its block."""
    output: list[str] = field(default_factory=list)

    def __str__(self):
        return "; ".join([*self.exports, self.line])


def blocks(text):
    """Yield each block's language and text. A block in a list is indented."""
    fenced = r"^( *)```(\w*)\n(.*?)^ *```"
    for indent, language, body in re.findall(fenced, text, re.DOTALL | re.MULTILINE):
        yield language, re.sub(rf"(?m)^{indent}", "", body)


def files_in(text):
    """Return the blocks that start with a file's name, like `# job.yaml`."""
    named = (re.match(r"# ([\w-]+\.\w+)\n", body) for _, body in blocks(text))
    return {each[1]: each.string for each in named if each}


def commands_in(text):
    """Return the commands in order. In a block with prompts, the other lines are output."""
    found = []
    for language, body in blocks(text):
        lines = re.sub(r"\s*\\\n\s*", " ", body).splitlines() if language in SHELLS else []
        prompted, exports, output = any(line.startswith("$ ") for line in lines), [], []
        for line in lines:
            if prompted and not line.startswith("$ "):
                output.append(line)
                continue
            line, output = re.sub(r"(^|\s+)#(\s.*|$)", "", line.removeprefix("$ ")).strip(), []
            if line.startswith("export "):
                exports = [*exports, line]
            elif CALL.search(line) and not SYNOPSIS.search(line):
                found.append(Shown(line, exports, output))
    return found


def keys_in(text):
    """Return the JSON keys that a page's tables list."""
    tables = re.findall(r"^\| Key \| Holds \|\n((?:\|.*\n)+)", text, re.MULTILINE)
    cells = [row.split("|")[1] for table in tables for row in table.splitlines()]
    return set(re.findall(r"`(\w+)`", " ".join(cells)))
