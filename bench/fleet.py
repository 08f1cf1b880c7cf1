"""A made-up fleet: most packages are shared, and each host has its own install dates."""

import json
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stocktake.inventory import wire
from stocktake.inventory.protos import RECORD, message_class
from stocktake.inventory.record import SNAPSHOT, Collection, Encoding, Host, Origin, Record
from stocktake.times import DAY, SECOND

_SYLLABLES = "ba con dex fi gli ha jo kit lo mu nix or pa qt ra ssl tu va xml zi net py gtk core".split()  # noqa: SIM905
_PLACEHOLDER_SECONDS = 1_700_000_000
_VERSIONS = 6
ADVISORY = "openssl"  # Every host has it and libssl3, at versions from 3.0.9 to 3.0.14.


@dataclass(frozen=True)
class Scan:
    record: Record
    items: int
    packages: list[tuple[str, str]]  # Name and version, for checking.


class Fleet:
    """`hosts` machines with about `packages` each. The same arguments give the same fleet."""

    def __init__(
        self,
        hosts: int,
        packages: int = 2000,
        *,
        seed: int = 1,
        tenants: int = 1,
        encoding: Encoding = Encoding.PROTOBUF,
        manager: str = "dpkg",
        first: int = 0,
    ) -> None:
        self.first = first  # The number in its first host's name.
        self.hosts, self._tenants, self._encoding, self._seed = hosts, tenants, encoding, seed
        self._random = np.random.default_rng(seed)
        universe = _universe(max(2 * packages, 50), manager, random.Random(seed))
        self._labels = [(item["name"], item["version"]) for item in universe]
        self._templates = [encode_items("package", [item], encoding) for item in universe]
        if encoding is Encoding.JSON:
            self._templates = [template[1:-1] + b"," for template in self._templates]
        self._lengths = np.array([len(template) for template in self._templates])
        common, names = packages * 17 // 20, len(universe) // _VERSIONS
        self._held, self._dates = [], []
        for _ in range(hosts):
            own = common + self._random.choice(names - common, packages - common, replace=False)
            chosen = np.concatenate([np.arange(common), np.sort(own)])
            behind = (self._random.random(packages) < 0.1) * self._random.integers(1, 3, packages)
            held = chosen * _VERSIONS + behind
            if manager == "rpm":  # Three kernels side by side.
                held[2:5] = 2 * _VERSIONS + np.arange(3)
            self._held.append(held.astype(np.int32))
            sessions = self._random.integers(1_600_000_000, 1_790_000_000, 20)
            dates = self._random.choice(sessions, packages) + self._random.integers(0, 120, packages)
            self._dates.append(dates.astype(np.int32))

    def origin(self, host: int) -> Origin:
        host += self.first
        address = f"10.{host >> 16}.{host >> 8 & 255}.{host & 255}"
        machine = Host(f"host-{host:05}.example", address, "Debian 12", "x86_64")
        return Origin(f"tenant-{host % self._tenants}", f"host-{host:05}", machine)

    def scan(self, host: int, at: int) -> Scan:
        held = self._held[host].tolist()
        body = np.frombuffer(bytearray(b"".join([self._templates[each] for each in held])), np.uint8)
        ends, dates = np.cumsum(self._lengths[self._held[host]]), self._dates[host]
        # Each template ends in a time of fixed width, which is overwritten in place.
        if self._encoding is Encoding.JSON:
            text = np.datetime_as_string(dates.astype("datetime64[s]")).astype("S19")
            body[ends[:, None] - len('Z"},') - 19 + np.arange(19)] = text.view(np.uint8).reshape(-1, 19)
            items = b"[%b]" % body.tobytes()[:-1]
        else:
            for place in range(5):
                body[ends - 5 + place] = dates >> 7 * place & 0x7F | (0x80 if place < 4 else 0)
            items = body.tobytes()
        return Scan(self.record(host, "package", items, at), len(held), [self._labels[each] for each in held])

    def record(self, host: int, kind: str, items: bytes, at: int) -> Record:
        collection = Collection("bench")
        return Record(
            f"scan-{host}-{at}",
            1,
            kind,
            SNAPSHOT,
            at,
            self.origin(host),
            collection,
            None,
            self._encoding,
            items,
        )

    def days(self, count: int, *, changing: float = 0.1) -> Iterator[Scan]:
        """Daily scans of every host, ending now. Each day, a share of the hosts upgrade three packages."""
        start = (
            time.time_ns() // SECOND * SECOND
            - (count - 1) * DAY
            - self.hosts * SECOND // 10 // SECOND * SECOND
        )
        for day in range(count):
            for host in range(self.hosts):
                at = start + day * DAY + host // 10 * SECOND
                if day and self._random.random() < changing:
                    held = self._held[host]
                    upgraded = 5 + self._random.choice(len(held) - 5, 3, replace=False)
                    held[upgraded] += (held[upgraded] + 1) % _VERSIONS - held[upgraded] % _VERSIONS
                    self._dates[host][upgraded] = at // SECOND
                yield self.scan(host, at)

    def other_kinds(self, host: int, at: int, *, processes: int = 200) -> Iterator[Scan]:
        """The seven other kinds. No two processes are alike."""
        rng = random.Random(f"{self._seed} {host} {at}")
        found = {
            "operating_system": [{"name": "Debian GNU/Linux", "version": "12", "platform": "debian"}],
            "kernel": [{"name": "Linux", "release": f"6.1.0-{rng.randrange(10, 30)}-amd64"}],
            "service": [
                {"name": f"unit-{n}", "start_mode": "enabled", "path": f"/lib/unit-{n}"} for n in range(90)
            ],
            "network_interface": [
                {"name": "eth0", "addresses": [f"{self.origin(host).host.ip}/8"], "mtu": 1500}
            ],
            "user": [
                {"name": f"user{n}", "uid": str(n), "groups": ["staff"], "shell": "/bin/sh"}
                for n in range(30)
            ],
            "hardware": [{"cpu_cores": 8, "memory_total_bytes": 1 << 34, "serial": f"S{host}"}],
            "process": [
                {
                    "pid": pid,
                    "name": f"job-{rng.randrange(999)}",
                    "path": f"/srv/{rng.getrandbits(40):x}",
                    "user": "app",
                }
                for pid in rng.sample(range(1, 1 << 22), processes)
            ],
        }
        for kind, items in found.items():
            yield Scan(self.record(host, kind, encode_items(kind, items, self._encoding), at), len(items), [])


def encode_items(kind: str, items: list[dict[str, object]], encoding: Encoding) -> bytes:
    if encoding is Encoding.JSON:
        dated = [
            item | ({"installed_at": "2023-11-14T22:13:20Z"} if kind == "package" else {}) for item in items
        ]
        return json.dumps(dated, separators=(",", ":")).encode()
    date = {"installed_at": {"seconds": _PLACEHOLDER_SECONDS}} if kind == "package" else {}
    return bytes(message_class(RECORD)(items=[{kind: item | date} for item in items]).SerializeToString())


def value_of(scan: Scan) -> bytes:
    return wire.encode(scan.record)


def _universe(count: int, manager: str, rng: random.Random) -> list[dict[str, object]]:
    """Every package, at each of its versions in turn."""

    def word(length: int) -> str:
        return "".join(rng.choices(_SYLLABLES, k=length))

    teams = [f"{word(3).title()} Maintainers <pkg-{word(3)}@lists.example.org>" for _ in range(300)]
    names = dict.fromkeys([ADVISORY, "libssl3", "kernel-core"])
    while len(names) < count:
        names[
            f"{rng.choice(['lib', 'lib', 'python3-', ''])}{word(4)}{rng.choice(['', '1', '-dev', '-common'])}"
        ] = None
    items = []
    for name in names:
        is_ssl = name in (ADVISORY, "libssl3")
        series = "3.0" if is_ssl else f"{rng.randrange(9)}.{rng.randrange(40)}"
        shared = {
            "architecture": rng.choice(["amd64", "amd64", "all"]),
            "manager": manager,
            "source": ADVISORY if is_ssl else word(3),
            "vendor": rng.choice(teams),
        }
        size = rng.randrange(20, 9000)
        items += [
            {
                "name": name,
                "version": f"{series}.{9 + step}-1~deb12u2",
                **shared,
                "size_bytes": (size + step) << 10,
            }
            for step in range(_VERSIONS)
        ]
    return items
