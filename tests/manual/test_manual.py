"""The manual and the help say what the code does."""

import re
import shlex

import click
import pytest
from click.shell_completion import ShellComplete
from manual_pages import PAGES, ROOT

from raytrain.cli.display import reference
from raytrain.cli.main import cli
from raytrain.config import fields
from raytrain.settings import registry


def commands(group=cli, path="raytrain"):
    for name, command in group.commands.items():
        yield f"{path} {name}", command
        if isinstance(command, click.Group):
            yield from commands(command, f"{path} {name}")


def test_the_settings_page_is_that_of_the_code():
    assert (ROOT / "docs/settings.md").read_text() == reference.page(), "run `make docs`"


def test_the_help_of_each_command_has_an_example():
    assert [path for path, command in commands() if f"{path}" not in command.help] == []


def shown_commands():
    """Whole commands: not a synopsis with [OPTIONS], nor one with … for what is left out."""
    blocks = [
        block
        for page in PAGES
        for block in re.findall(r"```\w*\n(.*?)```", page.read_text(), re.DOTALL)
    ]
    for text in [*blocks, *(command.help for _, command in commands())]:
        for line in re.findall(
            r"^\s*(?:\$ )?raytrain (.*)", text.replace("\\\n", ""), re.MULTILINE
        ):
            if not re.search(r"[\[…]", line):
                yield shlex.split(line, comments=True)


def test_each_command_that_is_shown_has_real_options_and_settings():
    known = {key for name in registry.names() for key, _ in fields(registry.load(name).settings)}
    shown = list(shown_commands())
    assert len(shown) > 60
    for words in shown:
        command = cli
        while isinstance(command, click.Group) and words and words[0] != "--help":
            command, words = command.commands[words[0]], words[1:]
        options = {name for each in command.params for name in each.opts} | {"--help"}
        for word in words:
            if re.fullmatch(r"--?[a-z-]+", word) and command.name != "predict":
                assert word in options, (command.name, words)
            elif key := re.match(r"([a-z]+\.[a-z_.]+)=", word):
                assert key[1] in known or key[1].rpartition(".")[0] in known, (command.name, words)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert anchor in slugs, f"{target}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_and_tests_that_a_page_names_exist(page):
    text = page.read_text()
    paths = re.findall(r"[` ]((?:raytrain|tasks|tests|benchmarks)/[a-z0-9_/.]*\w/?)[` ]", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []
    files = [*ROOT.glob("tests/**/test_*.py"), *ROOT.glob("raytrain/testing/*.py")]
    tests = "".join(file.read_text() for file in files)
    names = re.findall(r"`(test_\w+_\w+)`", text)
    assert [name for name in names if f"def {name}(" not in tests] == []


@pytest.mark.parametrize(
    ("before", "typed", "offered"),
    [
        ("", "res", ["resume"]),
        ("submit", "--wor", ["--workers"]),
        ("show", "fi", ["first"]),
        ("predict", "", ["first", "second"]),
        ("submit", "task=v", ["task=vqa"]),
        ("tune task =", "tra", ["translation"]),
        ("submit data.path =", "ta", ["a path"]),
        ("submit --config", "", ["a path"]),
        ("predict", "export-", ["a path"]),
        ("predict first", "", ["a path"]),
        ("predict first --video", "cl", ["a path"]),
        ("evaluate first --data", "", ["a path"]),
    ],
)
def test_tab_completes(home, before, typed, offered):
    for name in ("first", "second"):
        (home / "runs" / name).mkdir(parents=True)
    found = ShellComplete(cli, {}, "raytrain", "").get_completions(before.split(), typed)
    assert [each.value if each.type == "plain" else "a path" for each in found] == offered
