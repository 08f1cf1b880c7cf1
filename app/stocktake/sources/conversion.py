"""What every converter shares: the user's options, the names of assets, and the closing report."""

import hashlib
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from stocktake.errors import InputError
from stocktake.inventory.compose import tidy_host
from stocktake.inventory.kinds import EARLIEST_TIME, LATEST_TIME, MAX_CLOCK_SKEW, Kind
from stocktake.inventory.record import Origin
from stocktake.times import DAY, format_time

_MAX_ID_LENGTH = 64
_HASH_LENGTH = 10
_NOT_IN_AN_ID = re.compile(r"[^A-Za-z0-9._-]+")


@dataclass(frozen=True)
class Options:
    home: Path  # Where a converter keeps what it must remember between runs.
    tenant: str | None = None
    agent: str | None = None
    collected_at: int | None = None
    command_lines: bool = False  # They often hold passwords.

    @property
    def tenant_id(self) -> str:
        return "default" if self.tenant is None else self.tenant

    def origin(self, prefix: str, subject: str, *, os: str = "") -> Origin:
        """Name the asset that `subject` stands for, keeping the original as its host name."""
        if not (self.agent or subject):
            raise InputError("does not say what it describes; name the asset with --agent")
        return Origin(self.tenant_id, self.agent or agent_id(prefix, subject), tidy_host(subject, os=os))


@dataclass
class Report:
    """What became of the input. Anything dropped makes the run fail."""

    warn: Callable[[str], None]
    converted: Counter[str] = field(default_factory=Counter)  # By a noun: "package".
    skipped: Counter[str] = field(default_factory=Counter)  # By why it is no loss: "files, not packages".
    dropped: int = 0
    _subjects: dict[str, list[str]] = field(default_factory=dict)

    def drop(self, place: str, why: object) -> None:
        self.dropped += 1
        self.warn(f"error: {place}: {why}")

    def claim(self, origin: Origin, place: str) -> int:
        """Count a file for an asset, and return how many of this run came before it.

        Add that to --collected-at, or scans of one time would unite instead of replacing each other.
        """
        subjects = self._subjects.setdefault(origin.agent_id, [])
        subjects.append(origin.host.hostname)
        if subjects[0] != subjects[-1]:  # Through --agent, which is right for the releases of one image.
            self.warn(f"{place}: shares its id with {subjects[0]}, so the newer replaces the older")
        return len(subjects) - 1

    def summary(self) -> Iterator[str]:
        counts = [f"{count:,} {noun}{'s' * (count != 1)}" for noun, count in self.converted.items()]
        yield f"Converted: {', '.join(counts) or 'nothing'}."
        for why, count in self.skipped.most_common():
            yield f"Skipped {count:,}: {why}."
        if self.dropped:
            yield f"Not converted: {self.dropped:,}, named above."


def agent_id(prefix: str, subject: str, scope: str = "") -> str:
    """Return an id that differs for every source, subject and scope, and reads like the subject."""
    plain = f"{prefix}-{subject}"
    slug = _NOT_IN_AN_ID.sub("-", plain)
    if slug == plain and len(slug) <= _MAX_ID_LENGTH and not scope:
        return slug
    digest = hashlib.sha256(f"{scope}\n{subject}".encode(errors="surrogatepass")).hexdigest()[:_HASH_LENGTH]
    readable = re.sub("-+", "-", slug)[: _MAX_ID_LENGTH - _HASH_LENGTH - 1].rstrip("-")
    return f"{readable}-{digest}"


def require_storable(kind: Kind, collected_at: int) -> None:
    """Refuse a scan that `send` would refuse, while the user can still be told what to do about it."""
    now = time.time_ns()
    if not EARLIEST_TIME <= collected_at <= LATEST_TIME:
        raise InputError("has no real date; give a time with --collected-at, such as now")
    if collected_at > now + MAX_CLOCK_SKEW:
        fault = "which is in the future"
    elif collected_at < now - kind.retention:
        fault = f"older than the {kind.retention // DAY} days that {kind.name} records are kept"
    else:
        return
    raise InputError(
        f"is dated {format_time(collected_at)}, {fault}; give another time with --collected-at, such as now"
    )
