"""From a request's body to stamped messages that the worker is sure to store."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NoReturn

from msgspec.structs import replace

from stocktake.errors import RefusedError
from stocktake.gateway.batches import decode_batch
from stocktake.gateway.protocol import (
    MAX_BATCH_ITEMS,
    MAX_BATCH_RECORDS,
    MAX_BODY_BYTES,
    PROTOCOL_VERSION,
    Refusal,
    RejectedError,
)
from stocktake.inventory import json_form, wire
from stocktake.inventory.compose import retirement
from stocktake.inventory.contents import check_items
from stocktake.inventory.record import (
    ID,
    RETIRE_COLLECTOR,
    Encoding,
    Origin,
    Reason,
    Reception,
    Record,
    check_envelope,
    check_sendable,
    violation,
)
from stocktake.registry.host_node import BUNDLE_COLLECTOR
from stocktake.streams.publisher import Outgoing
from stocktake.streams.records import outgoing
from stocktake.streams.roster import Admission

_ITEM_MARKS = {Encoding.PROTOBUF: b"\x4a", Encoding.JSON: b","}  # An item's tag, or what follows an item.
_BYTES_PER_MARK = 64

# With these a host could take itself out of searches, or out of the registry.
_RESERVED_COLLECTORS = (RETIRE_COLLECTOR, BUNDLE_COLLECTOR)


def estimate_memory(body: bytes, encoding: Encoding) -> int:
    """An item can be two bytes long, so the size of a body does not bound the cost of counting its items."""
    return len(body) + _BYTES_PER_MARK * body.count(_ITEM_MARKS[encoding])


@dataclass(frozen=True)
class Submission:
    body: bytes
    encoding: Encoding
    sender: Admission


@dataclass(frozen=True)
class Accepted:
    messages: list[Outgoing]
    items: int


@dataclass
class _Opened:
    """A batch whose items are yet to be checked."""

    records: list[Record] = field(default_factory=list)  # Stamped, up to the first bad envelope.
    bad_envelope: RejectedError | None = None
    items: int = 0


class Intake:
    """Checks batches in one thread, those that are waiting together: each Arrow call has a fixed cost."""

    def __init__(self, gateway_id: str) -> None:
        self._gateway_id = gateway_id
        self._waiting: deque[tuple[Submission, asyncio.Future[Accepted | RejectedError]]] = deque()
        self._has_work = asyncio.Event()

    async def check(self, submission: Submission) -> Accepted:
        future: asyncio.Future[Accepted | RejectedError] = asyncio.get_running_loop().create_future()
        self._waiting.append((submission, future))
        self._has_work.set()
        if isinstance(outcome := await future, RejectedError):
            raise outcome.copy()
        return outcome

    async def run(self) -> NoReturn:
        while True:
            await self._has_work.wait()
            await self._check_some()

    async def _check_some(self) -> None:
        submissions, futures, size = [], [], 0
        while self._waiting and size < MAX_BODY_BYTES // 2:
            submission, future = self._waiting.popleft()
            submissions.append(submission)
            futures.append(future)
            size += len(submission.body)
        if not self._waiting:
            self._has_work.clear()
        try:
            outcomes = await asyncio.to_thread(check_batches, submissions, self._gateway_id, time.time_ns())
        except Exception as error:  # Our bug. Fail these requests, or one body could stop the whole fleet's.
            for future in futures:
                if not future.done():
                    future.set_exception(error)
            return
        for future, outcome in zip(futures, outcomes, strict=True):
            if not future.done():
                future.set_result(outcome)


def warm_up() -> None:
    """Arrow's first call imports hundreds of modules, which the first agents would otherwise wait for."""
    check_items(retirement(Origin("nobody", "nobody"), 0))


def check_batches(
    submissions: Sequence[Submission], gateway_id: str, now: int
) -> list[Accepted | RejectedError]:
    outcomes: dict[int, Accepted | RejectedError] = {}
    opened: dict[int, _Opened] = {}
    for place, submission in enumerate(submissions):
        try:
            opened[place] = _open(submission, gateway_id, now)
        except RejectedError as rejection:
            outcomes[place] = rejection.copy()
    refusals = iter(check_items([record for batch in opened.values() for record in batch.records]))
    for place, batch in opened.items():
        outcomes[place] = _conclude(batch, list(islice(refusals, len(batch.records))), now)
    return [outcomes[place] for place in range(len(submissions))]


def _open(submission: Submission, gateway_id: str, now: int) -> _Opened:
    batch = decode_batch(submission.body, submission.encoding)
    decoded = [_decode(value, submission.encoding, index) for index, value in enumerate(batch.records)]
    if not decoded:
        raise RejectedError(Refusal.EMPTY_BATCH, "the batch holds no records")
    if len(decoded) > MAX_BATCH_RECORDS:
        raise RejectedError(Refusal.BATCH_TOO_LARGE, f"the batch holds more than {MAX_BATCH_RECORDS} records")
    if batch.protocol_version != PROTOCOL_VERSION:
        raise RejectedError(Refusal.WRONG_VERSION, f"protocol_version must be {PROTOCOL_VERSION}")
    if not ID.fullmatch(batch.batch_id):
        raise RejectedError(Refusal.MALFORMED_BATCH_ID, f"must match {ID.pattern}", "batch_id")
    opened = _Opened(items=sum(count for _, count in decoded))
    if opened.items > MAX_BATCH_ITEMS:
        raise RejectedError(Refusal.BATCH_TOO_LARGE, f"the batch holds more than {MAX_BATCH_ITEMS:,} items")
    sender, reception = submission.sender, Reception(now, gateway_id, batch.batch_id)
    for index, (record, _) in enumerate(decoded):
        if isinstance(record, RejectedError):
            opened.bad_envelope = record
            break
        origin = replace(record.origin, agent_id=sender.agent_id, tenant_id=sender.tenant_id)
        stamped = replace(record, origin=origin, reception=reception)
        try:
            check_envelope(stamped)
            if stamped.collection.collector in _RESERVED_COLLECTORS:
                raise violation("collection.collector", "is reserved for the operator")
        except RefusedError as refusal:
            opened.bad_envelope = _invalid(refusal, index)
            break
        opened.records.append(stamped)
    return opened


def _decode(value: bytes, encoding: Encoding, index: int) -> tuple[Record | RejectedError, int]:
    try:
        record = json_form.decode(value) if encoding is Encoding.JSON else wire.decode_protobuf(value)
        return record, len(wire.split_items(record))
    except RefusedError as refusal:
        if refusal.reason == Reason.UNDECODABLE:
            raise _malformed(refusal) from None
        return _invalid(refusal, index), 0


def _conclude(batch: _Opened, refusals: list[RefusedError | None], now: int) -> Accepted | RejectedError:
    """Name the first bad record, since a Seagull agent takes those before it to be valid."""
    for refusal in refusals:
        if refusal and refusal.reason == Reason.UNDECODABLE:
            return _malformed(refusal)
    messages = []
    for index, (record, refusal) in enumerate(zip(batch.records, refusals, strict=True)):
        if refusal:
            return _invalid(refusal, index)
        value = wire.encode(record)
        try:
            check_sendable(record, len(value), now)
        except RefusedError as unsendable:
            return _invalid(unsendable, index)
        messages.append(outgoing(record, value))
    return batch.bad_envelope or Accepted(messages, batch.items)


def _malformed(refusal: RefusedError) -> RejectedError:
    return RejectedError(Refusal.MALFORMED, f"a record does not decode: {refusal}")


def _invalid(refusal: RefusedError, index: int) -> RejectedError:
    return RejectedError(Refusal.INVALID_RECORD, refusal.rule, refusal.where, index)
