"""Take the inventory of this machine, or of a file tree such as a mounted disk or an unpacked image."""

import hashlib
import platform
import re
import socket
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from stocktake.errors import InputError
from stocktake.inventory import kinds as all_kinds
from stocktake.inventory.compose import compose, tidy_host
from stocktake.inventory.kinds import KINDS, Kind
from stocktake.inventory.record import AGENT_ID, Host, Origin, Record, check_origin
from stocktake.sources.host import running
from stocktake.sources.host.packages import read_packages
from stocktake.sources.host.reading import Reading
from stocktake.sources.host.root import Root
from stocktake.sources.host.services import read_services
from stocktake.sources.host.system import read_operating_system, read_users

COLLECTOR = "stocktake.collect"

Reader = Callable[[Root, Reading], None]
_ON_DISK: dict[Kind, Reader] = {
    all_kinds.OPERATING_SYSTEM: read_operating_system,
    all_kinds.PACKAGE: read_packages,
    all_kinds.SERVICE: read_services,
    all_kinds.USER: read_users,
}
# Names that many machines and images share, which would then retire each other's items.
_NOBODY = re.compile(r"|localhost(\.localdomain)?|\(none\)|debuerreotype|buildkitsandbox", re.IGNORECASE)


@dataclass(frozen=True)
class Scan:
    """One kind's result. It has no records if nothing was found, and only deltas if a source failed."""

    kind: Kind
    records: list[Record]  # In the order to send them.
    item_count: int
    problems: list[str]


def collect(
    *,
    root: Path | None = None,
    agent: str | None = None,
    tenant: str = "default",
    collected_at: int | None = None,
    kinds: Iterable[str] = (),
    command_lines: bool = False,
) -> list[Scan]:
    """Scan the kinds named, or else all that can be read: under `root`, only those that live on disk.

    A source that fails becomes a problem of its scan. `InputError` means that no record could be made.
    """
    tree = Root(root) if root else Root(Path("/"), is_live=True)
    readers = _ON_DISK.copy()
    if tree.is_live:
        readers[all_kinds.KERNEL] = running.read_kernel
        readers[all_kinds.NETWORK_INTERFACE] = running.read_interfaces
        readers[all_kinds.HARDWARE] = running.read_hardware
        readers[all_kinds.PROCESS] = partial(running.read_processes, command_lines=command_lines)
    host = _describe_host(tree)
    origin = Origin(tenant, _agent_id(tree, host.hostname) if agent is None else agent, host)
    check_origin(origin)
    at = time.time_ns() if collected_at is None else collected_at
    named = set(kinds)
    return [
        _scan(_read(kind, readers.get(kind, _needs_a_running_machine), tree), origin, at)
        for kind in KINDS.values()
        if (kind.name in named if named else kind in readers)
    ]


def _read(kind: Kind, read: Reader, root: Root) -> Reading:
    reading = Reading(kind)
    with reading.attempt():
        read(root, reading)
    return reading


def _needs_a_running_machine(root: Root, reading: Reading) -> None:
    raise InputError("only a running machine can tell, so it is not collected under --root")


def _scan(reading: Reading, origin: Origin, collected_at: int) -> Scan:
    complete = bool(reading.items) and not reading.problems
    records = []
    with reading.attempt():
        records = compose(
            reading.kind,
            reading.items,
            origin=origin,
            collected_at=collected_at,
            collector=COLLECTOR,
            complete=complete,
        )
    return Scan(reading.kind, records, len(reading.items), reading.problems + reading.left_out)


def _describe_host(root: Root) -> Host:
    systems = _read(all_kinds.OPERATING_SYSTEM, read_operating_system, root).items
    system = " ".join(found[part] for found in systems for part in ("name", "version") if part in found)
    if root.is_live:
        return tidy_host(socket.gethostname(), running.main_address(), system, platform.machine())
    lines = (line.strip() for line in root.hint("/etc/hostname").split("\n"))
    return tidy_host(next((line for line in lines if line and not line.startswith("#")), ""), os=system)


def _agent_id(root: Root, hostname: str) -> str:
    if _NOBODY.fullmatch(hostname):
        # The machine id is meant to stay private, so only a hash of it leaves.
        if re.fullmatch(r"[0-9a-f]{32}", machine := root.hint("/etc/machine-id")):
            return f"host-{hashlib.sha256(f'{COLLECTOR} {machine}'.encode()).hexdigest()[:12]}"
        if root.is_live and AGENT_ID.fullmatch(hostname):
            return hostname
        raise InputError("this system has no host name of its own to be known by; name it with --agent")
    if AGENT_ID.fullmatch(hostname):
        return hostname
    slug = "-".join(re.findall(r"[A-Za-z0-9]+", hostname))[:55] or "host"
    return f"{slug}-{hashlib.sha256(hostname.encode()).hexdigest()[:8]}"
