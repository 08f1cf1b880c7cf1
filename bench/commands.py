"""Time every command, route and page as a user meets it, on a small fleet and on ten times a usual one."""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlencode

import click
from yarl import URL

from bench import questions, race, timing
from bench.fleet import Fleet, Scan
from stocktake.gateway.protocol import DESCRIPTOR_ROUTE
from stocktake.inventory import wire
from stocktake.inventory.record import Encoding
from tests.gateway.harness import client_tls, running_gateway
from tests.support.records import publish
from tests.support.stack import COMMAND, Stack

_ONE_LINE_PROGRAM = "import click; click.command()(lambda: None)()"
_SMALL_HOSTS, _USUAL_HOSTS, _PROCESSES = 4, 100, 100
_TENANT = "tenant-0"


def _scans(hosts: int, seed: int) -> Iterator[Scan]:
    """Half are Debian hosts of one tenant. The rest have rpm, three kernels and a tenant each."""
    half = hosts // 2
    for fleet in (
        Fleet(half, seed=seed, encoding=Encoding.JSON),
        Fleet(half, seed=seed + 1, encoding=Encoding.JSON, manager="rpm", tenants=hosts, first=half),
    ):
        for number, scan in enumerate(fleet.days(2)):
            yield scan
            if number >= half:
                yield from fleet.other_kinds(number - half, scan.record.collected_at, processes=_PROCESSES)


def _time_everything(stack: Stack, work: Path, hosts: int, seed: int) -> None:
    def commands(*listed: list[object]) -> None:
        timing.time_commands(listed, stack.env)

    scans, own, bundles, credentials = (work / name for name in ("scans", "own", "bundles", "credentials"))
    spoiled = []
    with scans.open("wb") as file:
        for number, scan in enumerate(_scans(hosts, seed)):
            file.write((value := wire.encode(scan.record)) + b"\n")
            if number % 100 == 0:
                spoiled.append((scan.record.origin.agent_id, value[:-2] + b",{}]}"))
    [scan] = Fleet(1, 10 * hosts if hosts > _SMALL_HOSTS else 50, seed=seed, encoding=Encoding.JSON).days(1)
    own.write_bytes(wire.encode(scan.record))

    commands(["collect"], ["send", scans])  # With no worker yet, since it would take one of the cores.
    publish(stack, spoiled)
    worker = stack.worker("inventory")
    stack.worker("registry")
    commands(
        ["status", "--wait"], ["status"], *questions.COMMANDS, ["export"], ["export", "--format", "jsonl"]
    )
    commands(
        ["quarantine", "list"], ["quarantine", "redrive"], ["registry", "record"], ["registry", "record"]
    )
    commands(["registry", "show"], ["registry", "show", questions.AGENT], ["registry", "audit"])
    commands(["bundle", "export", "--tenant", _TENANT, "--output", bundles], ["convert", bundles])
    commands(*(["bundle", *verb, bundles] for verb in (["verify"], ["apply"], ["publish", "--wait"])))
    commands(["token", "create", "--all-tenants"], ["token", "list"])
    commands(["token", "revoke", stack.json("token", "list")[0]["token_id"]])

    [head, *_] = stack.json("registry", "show", questions.AGENT)
    chain = urlencode({"tenant": _TENANT, "asset": head["asset_id"]})
    pages = ["/registry", f"/registry/chain?{chain}", "/quarantine", "/status"]
    plain = ["/api/v1/openapi.json", "/readyz"]
    timing.time_pages(stack, [*questions.PAGES, *pages, *(f"/api/v1{path}" for path in pages), *plain])
    for path in ("/", "/stats", "/metrics", "/readyz"):
        timing.show(f"worker {path}", timing.visit(worker.pid, worker.url + path))

    enroll = ["agent", "enroll", questions.AGENT, "--tenant", _TENANT, "--bundles", "--output", credentials]
    commands(["agent", "request", "new", "--output", work / "request"], enroll, ["agent", "list"])
    with running_gateway(stack) as gateway:
        through = ["--gateway", URL(gateway.url), "--credentials", credentials]
        commands(["send", own, *through], ["bundle", "publish", bundles, *through])
        commands(["agent", "run", "--once", *through])
        tls = client_tls(credentials)
        timing.show(
            f"gateway {DESCRIPTOR_ROUTE}", timing.visit(gateway.pid, gateway.url + DESCRIPTOR_ROUTE, tls=tls)
        )
    commands(["agent", "revoke", questions.AGENT], ["retire", questions.OTHER_AGENT], ["status", "--wait"])
    commands(["migrate"], ["rebuild", "--grace", "0s"], ["rebuild", "--registry"], ["env"])
    stack.end_spawned()
    commands(["down"], ["up", "--detach"])


@click.command()
@click.option("--scale", default=1.0, help="Multiplies the large number of hosts.")
@click.option("--seed", default=2)
def main(scale: float, seed: int) -> None:
    ours, plain = (
        min(timing.run([*command, "--help"]).seconds for _ in range(15))
        for command in (COMMAND, [sys.executable, "-c", _ONE_LINE_PROGRAM])
    )
    print(f"--help: {ours * 1000:.0f} ms, {ours / plain:.2f}x a one-line Click program")
    for hosts in (_SMALL_HOSTS, max(int(10 * _USUAL_HOSTS * scale), _SMALL_HOSTS)):
        timing.heading(f"{hosts:,} hosts of all kinds, with packages scanned on two days")
        with race.fresh_stack() as stack, tempfile.TemporaryDirectory() as directory:
            _time_everything(stack, Path(directory), hosts, seed)


if __name__ == "__main__":
    main()
