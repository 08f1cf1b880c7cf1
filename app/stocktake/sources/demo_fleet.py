"""A small made-up fleet with four weeks of history, so that a new user has something to ask about.

What a host has on a day follows from its name and that day alone. So a later run repeats the same
records, and adds only newer scans.
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass

from stocktake.inventory.compose import compose
from stocktake.inventory.kinds import KINDS, Item
from stocktake.inventory.record import Host, Origin, Record
from stocktake.times import DAY, HOUR, MINUTE

TENANT = "demo"
OLD_OPENSSL = "<3.0.11-1~deb12u2"

_DAYS = 28
_SILENT = {"db-04": 18}  # The last day on which it reports.
_NEW = {"web-09": 21, "web-10": 21, "edge-06": 25}  # The first.
_NEVER_PATCHED = {"web-03", "db-04", "build-02", "cache-03", "edge-05", "mail-01"}
_PATCH_DAYS = (3, 10, 17, 24)


@dataclass(frozen=True)
class _System:
    name: str
    version: str
    manager: str
    architecture: str
    kernels: tuple[str, str]
    # A line for each package: NAME or NAME/SOURCE, and then each version that it goes through.
    packages: str


_DEBIAN = _System(
    "Debian GNU/Linux",
    "12",
    "dpkg",
    "amd64",
    ("6.1.0-12-amd64", "6.1.0-13-amd64"),
    """openssl 3.0.9-1 3.0.11-1~deb12u1 3.0.11-1~deb12u2
    libssl3/openssl 3.0.9-1 3.0.11-1~deb12u1 3.0.11-1~deb12u2
    curl 7.88.1-10 7.88.1-10+deb12u4 7.88.1-10+deb12u5
    libc6/glibc 2.36-9+deb12u1 2.36-9+deb12u3
    openssh-server/openssh 1:9.2p1-2 1:9.2p1-2+deb12u2
    systemd 252.12-1~deb12u1 252.17-1~deb12u1 252.19-1~deb12u1
    tzdata 2023c-5 2023c-5+deb12u1
    apt 2.6.1
    bash 5.2.15-2
    ca-certificates 20230311
    coreutils 9.1-1
    python3 3.11.2-1
    sudo 1.9.13p3-1
    xz-utils 5.4.1-0.2
    zlib1g/zlib 1:1.2.13.dfsg-1""",
)
_ROCKY = _System(
    "Rocky Linux",
    "9.3",
    "rpm",
    "x86_64",
    ("5.14.0-362.8.1.el9_3", "5.14.0-362.13.1.el9_3"),
    """openssl 1:3.0.7-24.el9 1:3.0.7-25.el9_3 1:3.2.2-6.el9_5
    curl 7.76.1-26.el9 7.76.1-26.el9_3.2
    glibc 2.34-60.el9 2.34-83.el9.7
    openssh-server/openssh 8.7p1-30.el9_2 8.7p1-34.el9
    systemd 252-14.el9_2 252-18.el9
    tzdata 2023c-1.el9 2023d-1.el9
    bash 5.1.8-6.el9_1
    coreutils 8.32-34.el9
    dnf 4.14.0-8.el9
    python3 3.9.18-1.el9_3
    sudo 1.9.5p2-9.el9
    zlib 1.2.11-40.el9""",
)
_ALPINE = _System(
    "Alpine Linux",
    "3.18",
    "apk",
    "aarch64",
    ("6.1.55-0-lts", "6.1.62-0-lts"),
    """libssl3/openssl 3.1.2-r0 3.1.3-r0 3.1.4-r1
    curl 8.3.0-r0 8.4.0-r0 8.5.0-r0
    busybox 1.36.1-r2 1.36.1-r5
    musl 1.2.4-r1 1.2.4-r2
    openssh-server/openssh 9.3_p2-r0 9.3_p2-r1
    apk-tools 2.14.0-r2
    ca-certificates 20230506-r0
    zlib 1.2.13-r1""",
)
# How many hosts have a role, their system, and the package that makes the role.
_ROLES = {
    "web": (10, _DEBIAN, "nginx 1.22.1-9 1.22.1-9+deb12u1"),
    "app": (8, _DEBIAN, "gunicorn 20.1.0-6"),
    "build": (3, _DEBIAN, "docker.io 20.10.24+dfsg1-1"),
    "mail": (1, _DEBIAN, "postfix 3.7.6-0+deb12u2 3.7.9-0+deb12u1"),
    "db": (5, _ROCKY, "postgresql 13.11-1.el9_2 13.13-1.el9_3"),
    "cache": (4, _ROCKY, "redis 6.2.7-1.el9"),
    "edge": (6, _ALPINE, "haproxy 2.6.14-r0 2.6.15-r0"),
    "dns": (3, _ALPINE, "unbound 1.17.1-r1"),
}
_TOOLS = {"tcpdump": "4.99.3", "strace": "6.1", "htop": "3.2.2", "jq": "1.6", "rsync": "3.2.7"}


def records(started: int, now: int) -> Iterator[Record]:
    """The four weeks before `started`, and each host's latest scan before `now`."""
    for subnet, (role, (count, system, _)) in enumerate(_ROLES.items(), 1):
        for number in range(1, count + 1):
            name = f"{role}-{number:02}"
            address, os = f"10.20.{subnet}.{10 + number}", f"{system.name} {system.version}"
            origin = Origin(TENANT, name, Host(f"{name}.example.com", address, os, system.architecture))
            ago = random.Random(name).choice([50 * MINUTE, 50 * MINUTE, 5 * HOUR, 20 * HOUR])
            first_scan = started - _DAYS * DAY - random.Random(address).randrange(ago // MINUTE) * MINUTE
            last_day = _SILENT.get(name, max((now - first_scan) // DAY, _DAYS))
            before: dict[str, list[Item]] = {}
            for day in (*range(_NEW.get(name, 0), min(last_day, _DAYS + 1)), last_day):
                found = _inventory(origin, min(day, _DAYS))
                for kind, items in found.items():
                    if day == last_day or items != before.get(kind):
                        at = first_scan + day * DAY
                        yield from compose(
                            KINDS[kind], items, origin=origin, collected_at=at, collector="demo"
                        )
                before = found


def _inventory(origin: Origin, day: int) -> dict[str, list[Item]]:
    name = origin.agent_id
    _, system, main_package = _ROLES[name.partition("-")[0]]
    service = main_package.split()[0]
    has_failed = name == "cache-02" and day >= 27
    accounts = {"root": "0", service: "110", "deploy": "1000"}
    if name.startswith("build") and 12 <= day < 22:
        accounts["contractor"] = "1001"
    packages = [_package(name, system, line, day) for line in (*system.packages.splitlines(), main_package)]
    for tool, version in _TOOLS.items():  # Installed to look into something, and usually removed again.
        chance = random.Random(f"{name} {tool}")
        if (installed := chance.randrange(1, 3 * _DAYS)) <= day < installed + chance.randrange(1, 12):
            packages.append(_package(name, system, f"{tool} {version}", day))
    mac = f"52:54:00:{random.Random(name).randbytes(3).hex(':')}"
    return {
        "operating_system": [{"name": system.name, "version": system.version, "family": "linux"}],
        "kernel": [{"name": "Linux", "release": system.kernels[_is_patched(name, 2, day)]}],
        "package": packages,
        "service": [
            {"name": "sshd", "state": "running", "start_mode": "enabled"},
            {"name": service, "state": "failed" if has_failed else "running", "start_mode": "enabled"},
        ],
        "network_interface": [
            {"name": "eth0", "mac": mac, "addresses": [f"{origin.host.ip}/24"], "state": "up", "mtu": 1500}
        ],
        "user": [
            {"name": user, "uid": uid, "shell": "/sbin/nologin" if user == service else "/bin/sh"}
            for user, uid in accounts.items()
        ],
        "hardware": [{"cpu_cores": 4, "memory_total_bytes": 16 << 30, "vendor": "QEMU", "model": "virt"}],
    }


def _package(host: str, system: _System, line: str, day: int) -> Item:
    names, *versions = line.split()
    name, _, source = names.partition("/")
    rounds = sorted(random.Random(source or name).sample(range(len(_PATCH_DAYS)), len(versions) - 1))
    version = versions[sum(_is_patched(host, number, day) for number in rounds)]
    item = {"name": name, "version": version, "architecture": system.architecture, "manager": system.manager}
    return item | ({"source": source} if source else {})


def _is_patched(host: str, round_number: int, day: int) -> bool:
    """A round of patches takes a few days to reach the fleet, and now and then misses a host."""
    delay = random.Random(f"{host} {round_number}").choice([0, 0, 0, 0, 1, 1, 1, 2, 2, 3, 4, _DAYS])
    return host not in _NEVER_PATCHED and day >= _PATCH_DAYS[round_number] + delay
