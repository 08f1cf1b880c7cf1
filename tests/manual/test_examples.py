"""The manual's examples, run as written: a shell for each page, all on one demo stack."""

import gzip
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import click
import pytest

from stocktake.cli import stocktake
from tests.manual.pages import CHECKOUT, PAGES, blocks, examples, is_as_shown
from tests.registry.making import run_sql
from tests.support.records import query
from tests.support.stack import Stack

# An example that matches none of these is run. One that does is only parsed.
CANNOT_RUN = {
    "needs Docker": r"docker|passwords\.sh|\$\w+_PASSWORD",
    "needs other servers": r"example\.org|/run/secrets|--cluster|^rpk ",
    "needs systemd or the system's folders": r"systemctl|[ =]/(etc|var|mnt|usr)/",
    "needs Syft": r"^syft ",
    "runs until stopped": r"^stocktake (worker|web|gateway) |--follow|agent run(?!.*--once)",
    "installs, tests or measures the project": r"^make |-m bench",
    "is run by local/test_offline.py": r"^stocktake download |\bvenv\b",
    "is run by faults/test_backup.py": r"\$\{?PART",
} | ({} if shutil.which("curl") else {"needs curl": r"^curl "})

# The pages share a fleet. Bundles retires a host, and the local stack's page ends by stopping it.
LAST = ["bundles.md", "local-stack.md"]


def obstacle(example):
    return next((why for why, pattern in CANNOT_RUN.items() if re.search(pattern, example.command)), None)


def runnable(page):
    return [example for example in examples(page) if not obstacle(example)]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    stack = Stack(tmp_path_factory.mktemp("manual"))
    try:
        stack.printed = stack.run("demo").stdout
        yield stack
    finally:
        stack.close()


def test_the_demo_reads_this_machine_back(demo):
    assert os.uname().release in demo.printed
    assert "stocktake down" in demo.printed


def test_the_sql_example_finds_the_demos_packages(demo):
    [sql] = blocks("architecture.md", "sql")
    assert ("web-03", "7.88.1-10") in query(demo, sql.replace("'default'", "'demo'"))


@pytest.mark.parametrize("page", [*(page for page in PAGES if runnable(page) and page not in LAST), *LAST])
def test_examples_succeed_and_print_what_the_page_shows(page, demo, tmp_path):
    preludes = PREPARE[page](demo, tmp_path) if page in PREPARE else {}
    outputs = {tmp_path / f"output-{number}": example for number, example in enumerate(runnable(page))}
    script = [
        f"{preludes.get(example.command, '')}\n{{ {example.command}\n}} >{shlex.quote(str(output))} 2>&1"
        for output, example in outputs.items()
    ]
    env = {name: value for name, value in os.environ.items() if not name.startswith("STOCKTAKE_")}
    env |= {"STOCKTAKE_HOME": str(demo.home), "PATH": f"{Path(sys.executable).parent}:{env['PATH']}"}
    env["PYTHONUNBUFFERED"] = "1"  # So that rows and totals come in the order that a terminal shows.

    # A failure before `&&` does not stop a shell, hence `|| exit`.
    shell = ["bash", "-uo", "pipefail", "-c", "".join(f"{step} || exit\n" for step in script)]
    done = subprocess.run(shell, cwd=tmp_path, env=env, stdin=subprocess.DEVNULL)

    printed = [(example, output.read_text()) for output, example in outputs.items() if output.exists()]
    assert done.returncode == 0, f"$ {printed[-1][0].command}\n{printed[-1][1]}"
    assert len(printed) == len(outputs)
    for example, output in printed:
        assert not example.shown or is_as_shown(output, example.shown), f"$ {example.command}\n{output}"


@pytest.mark.parametrize(
    "example",
    [
        pytest.param(example, id=f"{page}: {example.command[:50]}: {why}")
        for page in PAGES
        for example in examples(page)
        if (why := obstacle(example))
    ],
)
def test_an_example_that_cannot_run_here_is_parsed(example, monkeypatch):
    subprocess.run(["bash", "-n", "-c", example.command], check=True)
    for kind in (click.Path, click.File):  # The files are on the reader's machine.
        monkeypatch.setattr(kind, "convert", lambda self, value, *_: value)
    for line in re.findall(r"(?:^|[ (]|bin/)stocktake ([^|#)>&;]*)", example.command.replace("\\\n", " ")):
        words, command = shlex.split(line), stocktake
        while isinstance(command, click.Group):
            command = command.get_command(click.Context(command), words.pop(0))
            assert command, line
        with suppress(click.exceptions.Exit):  # An option such as --osquery-pack answers while it is parsed.
            command.make_context(command.name, words)


def test_output_that_differs_from_the_page_is_noticed():
    shown = ["NAME  HOSTS", "…", "Found on … assets."]
    assert is_as_shown("NAME     HOSTS\na 1\nb 2\nFound on 3 assets.\n", shown)
    assert not is_as_shown("NAME  VERSION\nFound on 3 assets.\n", shown)
    assert not is_as_shown("NAME  HOSTS\nFound on 3 assets.\nerror\n", shown)


# Each makes what its page takes the reader to have, and returns shell code to run before some commands.


def _bundles(stack, folder):
    [program] = blocks("bundles.md", "python")
    (folder / "example.py").write_text(program)
    (folder / "tests").symlink_to(CHECKOUT / "tests")
    run_sql(stack.postgres, "CREATE DATABASE other_site")
    other_site = urlsplit(stack.postgres)._replace(path="/other_site").geturl()
    (folder / "other-site").write_text(other_site)
    return {"stocktake migrate": 'export STOCKTAKE_POSTGRES="$(cat other-site)"'}


def _convert(stack, folder):
    (folder / "sboms").mkdir()
    stack.run("export", "web-01", "--format", "cyclonedx", "--output", folder / "sboms/web-01.json")
    package = {"SPDXID": "SPDXRef-a", "name": "left-pad", "versionInfo": "1.3.0"}
    release = {"spdxVersion": "SPDX-2.3", "SPDXID": "SPDXRef-DOCUMENT", "name": "shop", "packages": [package]}
    (folder / "release.spdx.gz").write_bytes(gzip.compress(json.dumps(release).encode()))
    return {}


def _deployment(stack, folder):
    return {"stocktake migrate": 'eval "$(stocktake env)"'}


PREPARE = {"bundles.md": _bundles, "convert.md": _convert, "deployment.md": _deployment}
