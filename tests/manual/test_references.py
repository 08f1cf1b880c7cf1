"""What the manual names must exist: pages, headings, commands, options and topics."""

import re

import click
import pytest

from stocktake.cli import stocktake
from stocktake.streams import topics
from tests.manual.pages import PAGES, prose

OTHER_PROGRAMS_OPTIONS = {"--scale"}


def commands_of(group, prefix=""):
    context = click.Context(group)
    for name in group.list_commands(context):
        if isinstance(command := group.get_command(context, name), click.Group):
            yield from commands_of(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


COMMANDS = dict(commands_of(stocktake))


def options_of(*commands):
    return {"--help", *(name for command in commands for option in command.params for name in option.opts)}


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path.name), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_list_of_commands_is_the_real_one():
    assert re.findall(r"^\| \[`([a-z ]+)`\]", prose("commands.md"), re.MULTILINE) == list(COMMANDS)


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\(docs/([\w-]+\.md)\)", prose("README.md").partition("## Manual")[2])
    assert sorted([*listed, "README.md"]) == sorted(PAGES)


def test_every_topic_is_described():
    described = prose("deployment.md")
    assert [topic.name for topic in topics.ALL if f"`{topic.name}`" not in described] == []


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = PAGES[page].parent / (file or page)
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


@pytest.mark.parametrize("page", [page for page in PAGES if page != "benchmarks.md"])  # It has its own.
def test_commands_and_options_in_the_prose_exist(page):
    for code in re.findall(r"`([^`]+)`", prose(page)):
        words = f"{' '.join(code.split()).removeprefix('stocktake ')} "
        named = [command for name, command in COMMANDS.items() if words.startswith(f"{name} ")]
        assert named or not re.match("stocktake [a-z]", code), code
        if named or code.startswith("--"):
            known = options_of(*(named or COMMANDS.values())) | OTHER_PROGRAMS_OPTIONS
            assert set(re.findall(r"--[a-z-]+", code.partition("| stocktake")[0])) <= known, code
