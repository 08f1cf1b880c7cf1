"""Carry the records of some files to the broker or a gateway, reading the next while the last are sent."""

import asyncio
import os
import queue
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from stocktake.cli.output import progress_bar, say
from stocktake.errors import InputError, RefusedError, UnavailableError
from stocktake.sources.files import STANDARD_INPUT, display_name, open_text
from stocktake.sources.json_values import json_values
from stocktake.sources.outbox import Outbox, Parcel, checked, waves

_BATCH_BYTES = 24 << 20
_BATCH_RECORDS = 5_000
_QUIET_SECONDS = 0.5  # After which what a live pipe has given so far is sent.

Deliver = Callable[[list[Parcel]], Awaitable[Sequence[RefusedError | None]]]


@dataclass
class Tally:
    sent: int = 0
    refused: int = 0


@asynccontextmanager
async def to_broker(url: str) -> AsyncIterator[tuple[Deliver, str | None]]:
    from stocktake.streams.publisher import Publisher
    from stocktake.streams.records import outgoing
    from stocktake.streams.topics import INVENTORY, check_topics

    async def deliver(parcels: list[Parcel]) -> list[None]:
        await publisher.publish(
            INVENTORY, (outgoing(each.record, each.value) for each in parcels if each.record)
        )
        return [None] * len(parcels)

    await check_topics(url, [INVENTORY])
    async with Publisher(url) as publisher:
        yield deliver, None


@asynccontextmanager
async def to_gateway(url: str, credentials: Path) -> AsyncIterator[tuple[Deliver, str | None]]:
    from stocktake.gateway.client import GatewayClient

    async with GatewayClient(url, credentials) as client:
        yield (
            lambda parcels: client.send_records([each.record for each in parcels if each.record]),
            client.agent_id,
        )


async def send_files(paths: Sequence[str], outbox: Outbox, deliver: Deliver) -> Tally:
    tally = Tally()
    sizes = None if STANDARD_INPUT in paths else sum(Path(path).stat().st_size for path in paths)
    with progress_bar() as bar:
        task = bar.add_task("Sending", total=sizes or None)
        parcels = _parcels(paths, outbox, lambda done: bar.update(task, completed=done))
        read = partial(
            asyncio.get_running_loop().run_in_executor, None, next, map(checked, _batches(parcels)), None
        )
        try:
            coming = read()
            while (batch := await coming) is not None:
                coming = read()
                outbox.drop_broken_scans(batch)
                for wave in waves(batch):
                    outbox.drop_broken_scans(wave)
                    good = [parcel for parcel in wave if not parcel.refusal]
                    for parcel, refusal in zip(good, await deliver(good), strict=True):
                        parcel.refusal = refusal
                    outbox.drop_broken_scans([parcel for parcel in good if parcel.refusal])
                    _report(wave, tally)
        except UnavailableError as error:
            error.add_note(f"{tally.sent:,} records were acknowledged. Sending them all again is safe.")
            raise
    return tally


def _report(parcels: list[Parcel], tally: Tally) -> None:
    for parcel in parcels:
        if parcel.refusal:
            say(f"{parcel.place}: {parcel.refusal}".removeprefix(": "))
            tally.refused += 1
        else:
            tally.sent += 1


def _parcels(paths: Sequence[str], outbox: Outbox, on_progress: Callable[[int], None]) -> Iterator[Parcel]:
    done = 0
    for path in paths:
        is_file = path != STANDARD_INPUT and Path(path).is_file()
        try:
            with open_text(path, errors="surrogateescape") as stream:
                for found in json_values(stream):
                    yield outbox.open(display_name(path), found)
                    if is_file:
                        on_progress(done + os.lseek(stream.fileno(), 0, os.SEEK_CUR))
        except InputError as error:
            yield Parcel("", None, refusal=RefusedError("unreadable", "", str(error)))
        done += Path(path).stat().st_size if is_file else 0


def _batches(parcels: Iterator[Parcel]) -> Iterator[list[Parcel]]:
    """Group parcels, never cutting between neighbouring parts of a scan. They are read in a thread."""
    waiting: queue.Queue[Parcel | BaseException | None] = queue.Queue(maxsize=64)

    def read() -> None:
        try:
            for parcel in parcels:
                waiting.put(parcel)
            waiting.put(None)
        except BaseException as error:
            waiting.put(error)

    threading.Thread(target=read, daemon=True).start()
    batch: list[Parcel] = []
    size, opened_at = 0, time.monotonic()
    while True:
        try:
            parcel = waiting.get(timeout=_QUIET_SECONDS)
        except queue.Empty:
            yield batch  # Even an empty one, so that the caller can be interrupted.
            batch, size = [], 0
            continue
        if isinstance(parcel, BaseException):
            raise parcel
        if parcel is None:
            yield batch
            return
        is_full = size >= _BATCH_BYTES or len(batch) >= _BATCH_RECORDS or time.monotonic() - opened_at > 2
        if batch and is_full and (parcel.scan != batch[-1].scan or size >= 4 * _BATCH_BYTES):
            yield batch
            batch, size = [], 0
        if not batch:
            opened_at = time.monotonic()
        batch.append(parcel)
        size += len(parcel.value)
