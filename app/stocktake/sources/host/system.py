"""The operating system and its accounts."""

import grp
import os
import platform
import pwd
import shlex
import struct
from collections import defaultdict
from contextlib import suppress

from stocktake.errors import InputError
from stocktake.sources.host.reading import Reading
from stocktake.sources.host.root import Root
from stocktake.sources.host.spelling import os_family, whole_number
from stocktake.times import SECOND

_OS_RELEASE = ("/etc/os-release", "/usr/lib/os-release")
# glibc's entry for one uid: a time, a terminal and a host. The time is wider on these machines.
_LASTLOG = struct.Struct("=q288x" if platform.machine() in ("aarch64", "s390x", "loongarch64") else "=I288x")


def read_operating_system(root: Root, reading: Reading) -> None:
    if root.is_live and (version := platform.mac_ver()[0]):
        reading.add(name="macOS", version=version, platform="darwin", family="darwin")
    elif path := next(filter(root.stat, _OS_RELEASE), None):
        release = _parse_assignments(root.text(path))
        if not (name := release.get("NAME") or release.get("PRETTY_NAME") or release.get("ID")):
            raise InputError(f"{path} names no operating system")
        reading.add(
            name=name,
            version=release.get("VERSION_ID"),
            build=release.get("BUILD_ID"),
            platform=release.get("ID"),
            codename=release.get("VERSION_CODENAME") or release.get("UBUNTU_CODENAME"),
            family=os_family(release.get("ID", ""), release.get("ID_LIKE", "")),
        )


def _parse_assignments(text: str) -> dict[str, str]:
    """Line by line, so that a stray quote or byte costs one value. `distro` would give up the file."""
    values = {}
    for line in text.split("\n"):
        key, _, value = line.partition("=")
        with suppress(ValueError):
            values[key.strip()] = " ".join(shlex.split(value[:4096], comments=True))
    return values


def read_users(root: Root, reading: Reading) -> None:
    if root.is_live:  # The C library also knows the accounts of a directory service.
        accounts = [[str(value) for value in account] for account in pwd.getpwall()]
        groups = [[name, "", str(gid), ",".join(members)] for name, _, gid, members in grp.getgrall()]
    elif root.has("/etc/passwd"):
        accounts = _parse_table(root.text("/etc/passwd"), 7)
        groups = _parse_table(root.hint("/etc/group"), 4)
    else:
        return
    group_names = {gid: name for name, _, gid, _ in reversed(groups)}
    memberships = defaultdict(set)
    for group, _, _, members in groups:
        for member in members.split(","):
            memberships[member.strip()].add(group)
    for name, _, uid, gid, _, home, shell in accounts:
        reading.add(
            name=name,
            uid=uid,
            gid=gid,
            home=home,
            shell=shell,
            groups=sorted({group_names.get(gid, ""), *memberships[name]}),
            last_login=_last_login(root, whole_number(uid)) if root.is_live else None,
        )


def _parse_table(text: str, width: int) -> list[list[str]]:
    """Lines that start with + or - refer to NIS, and name no account of their own."""
    rows = (line.strip().split(":") for line in text.split("\n"))
    return [(row + [""] * width)[:width] for row in rows if len(row) > 2 and row[0][:1] not in "#+-"]


def _last_login(root: Root, uid: int) -> int | None:
    with suppress(OSError, struct.error), root.open("/var/log/lastlog") as file:
        seconds: int = _LASTLOG.unpack(os.pread(file.fileno(), _LASTLOG.size, uid * _LASTLOG.size))[0]
        return seconds * SECOND
    return None
