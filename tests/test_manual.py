"""The manual's examples, run as written."""

import json
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import click
import pytest

from stocktake.cli import stocktake
from stocktake.times import format_time
from tests.support.records import query, settle
from tests.support.stack import Stack

CHECKOUT = Path(__file__).parents[1]
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]


def blocks(page, language=r"\w*"):
    return re.findall(rf"^```{language}\n(.*?)^```", (CHECKOUT / page).read_text(), re.DOTALL | re.MULTILINE)


def test_the_demo_and_then_the_readmes_commands_work_on_a_new_home(tmp_path):
    stack = Stack(tmp_path / "home")
    env = {name: value for name, value in os.environ.items() if not name.startswith("STOCKTAKE_")}
    env |= {"STOCKTAKE_HOME": str(stack.home), "PATH": f"{Path(sys.executable).parent}:{env['PATH']}"}
    [session] = blocks("README.md", "console")
    try:
        demo = stack.run("demo").stdout
        script = re.sub(r"^\$ ", "", session, flags=re.MULTILINE)
        shell = ["bash", "-eo", "pipefail", "-c", script]
        done = subprocess.run(shell, cwd=tmp_path, env=env, capture_output=True, text=True)
    finally:
        stack.close()
    assert os.uname().release in demo
    assert "stocktake down" in demo
    assert done.returncode == 0, done.stderr
    assert "libssl3" in done.stdout


def test_the_example_record_is_stored_and_the_example_query_finds_it(workers, tenant):
    [example] = blocks("docs/records.md", "json")
    record = json.loads(example.replace("acme", tenant)) | {"collected_at": format_time(time.time_ns())}
    workers.run("send", "-", input=json.dumps(record))
    settle(workers)
    [sql] = blocks("docs/architecture.md", "sql")
    assert query(workers, sql.replace("default", tenant)) == [("web-1", "7.88.1-10")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_command_and_option_in_the_manual_exists(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
    examples = "\n".join(blocks(page, "(?:sh|console|bash)")).replace("\\\n", " ")
    for line in re.findall(r"(?:^|[$|(] ?|&& )stocktake ([^|#)\n]*)", examples, re.MULTILINE):
        words, command = shlex.split(line), stocktake
        context = click.Context(command)
        while isinstance(command, click.Group) and not words[0].startswith("-"):
            command = command.get_command(context, words.pop(0))
            assert command, line
        known = {name for parameter in command.get_params(context) for name in parameter.opts}
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known, line
