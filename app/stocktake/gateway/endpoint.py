"""The agent on an endpoint: collect, spool what changed, and send what is spooled."""

import asyncio
import hashlib
import logging
import random
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

import msgspec

from stocktake.errors import InputError, RefusedError, SetupError, UnavailableError
from stocktake.gateway.client import BusyError, GatewayClient
from stocktake.gateway.spool import Spool
from stocktake.inventory.kinds import MAX_CLOCK_SKEW
from stocktake.inventory.record import Record
from stocktake.sources.host import Scan
from stocktake.times import DAY

_JITTER = 0.1
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 2, 900

log = logging.getLogger(__name__)


@dataclass
class Outcome:
    sent: int = 0
    unchanged: int = 0
    problems: int = 0


@dataclass(frozen=True)
class Endpoint:
    connect: Callable[[], GatewayClient]  # Called each time, so that new credentials need no restart.
    collect: Callable[[str, int], list[Scan]]  # From the agent id and the time of the scan.
    spool: Spool
    warn: Callable[[str], None]

    async def run_once(self) -> Outcome:
        outcome = Outcome()
        await self._take_stock(outcome)
        await self._send_spooled(outcome)
        return outcome

    async def run_until_stopped(self, interval: float) -> None:
        self.connect()  # Settings that are wrong from the start should fail where someone is watching.
        loop = asyncio.create_task(self._run(interval))
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, loop.cancel)
        with suppress(asyncio.CancelledError):
            await loop

    async def _run(self, interval: float) -> NoReturn:
        scan_at = send_at = time.monotonic()
        backoff = _FIRST_RETRY_SECONDS
        while True:
            outcome = Outcome()
            try:
                if time.monotonic() >= scan_at:
                    scan_at = time.monotonic() + interval * random.uniform(1 - _JITTER, 1 + _JITTER)
                    await self._take_stock(outcome)
                if time.monotonic() >= send_at and self.spool.waiting():
                    await self._send_spooled(outcome)
                    log.info("sent", extra={"scans": outcome.sent})
                    backoff = _FIRST_RETRY_SECONDS
            except (UnavailableError, SetupError, InputError, OSError) as error:
                pause = max(backoff, error.retry_after if isinstance(error, BusyError) else 0)
                send_at = time.monotonic() + pause * random.uniform(1, 1.5)
                backoff = min(2 * backoff, _LAST_RETRY_SECONDS)
                log.warning("%s", error, extra={"spooled": len(self.spool.waiting())})
            await asyncio.sleep(
                (min(scan_at, send_at) if self.spool.waiting() else scan_at) - time.monotonic()
            )

    async def _take_stock(self, outcome: Outcome) -> None:
        identity, now = self.connect().identity, time.time_ns()
        # Times keep rising across a small step back of the clock. A time further ahead was never accepted.
        earlier = (each.collected_at for each in self.spool.latest.values())
        now = max([now, *(at + 1 for at in earlier if at < now + MAX_CLOCK_SKEW)])
        for scan in await asyncio.to_thread(self.collect, identity.agent_id, now):
            problems = list(scan.problems)
            if scan.records:
                # A new certificate may mean a new tenant, which has seen nothing yet.
                digest = _digest(scan, identity.fingerprint)
                latest = self.spool.latest.get(scan.kind.name)
                if latest and latest.digest == digest and 0 <= now - latest.collected_at < DAY:
                    outcome.unchanged += 1
                else:
                    try:
                        self.spool.add(scan.records, digest)
                    except InputError as error:
                        problems.append(str(error))
            for problem in problems:
                self.warn(f"{scan.kind.name}: {problem}")
            outcome.problems += len(problems)

    async def _send_spooled(self, outcome: Outcome) -> None:
        async with self.connect() as client:
            for scan in self.spool.waiting():
                try:
                    await _send_scan(client, self.spool.read(scan))
                except RefusedError as refusal:
                    self.warn(f"{scan.name} is dropped: {refusal}")
                    self.spool.drop(scan)
                    outcome.problems += 1
                else:
                    scan.unlink()
                    outcome.sent += 1


async def _send_scan(client: GatewayClient, records: list[Record]) -> None:
    """The last record goes only after the others, since a snapshot would retire what a lost part held."""
    for wave in (records[:-1], records[-1:]):
        if refusal := next(filter(None, await client.send_records(wave)), None):
            raise refusal


def _digest(scan: Scan, fingerprint: str) -> str:
    """Leave out the order of items, and the fields that move by themselves."""
    restless = {field.name for field in scan.kind.fields if field.restless}
    items = sorted(
        msgspec.json.encode({name: value for name, value in item.items() if name not in restless})
        for record in scan.records
        for item in msgspec.json.decode(record.items)
    )
    last = scan.records[-1]
    return hashlib.sha256(
        b"".join([msgspec.json.encode([fingerprint, last.mode, last.origin]), *items])
    ).hexdigest()
