"""Bound the requests and bytes in flight, so that neither a crowd nor a slow sender exhausts the gateway."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

from aiohttp import web
from aiohttp.http import HttpProcessingError

from stocktake.gateway.protocol import MAX_BODY_BYTES, Refusal, RejectedError

MAX_BYTES = 128 << 20
_SHARES = 4  # One agent gets at most a quarter.
_RESERVATION_SECONDS = 1
_PATIENCE_SECONDS = 8
_MAX_QUEUED = 1024


@dataclass
class Load:
    requests: int = 0
    size: int = 0


class Capacity:
    def __init__(self, max_requests: int = 512, max_bytes: int = MAX_BYTES, read_seconds: float = 30) -> None:
        self.max_requests = max_requests
        self.max_bytes = max_bytes
        self.read_seconds = read_seconds
        self.patience_seconds: float = _PATIENCE_SECONDS
        self.load = Load()
        self._queue: dict[asyncio.Future[None], None] = {}  # In order of arrival.
        self._by_agent: dict[str, Load] = {}

    async def wait_for_room(self) -> None:
        """Queue for a while, body unread: a refused body is decrypted for nothing, and comes again."""
        if self._is_crowded() and self.max_requests and len(self._queue) < _MAX_QUEUED:
            turn = asyncio.get_running_loop().create_future()
            self._queue[turn] = None
            try:
                await asyncio.wait([turn], timeout=self.patience_seconds)
            finally:
                self._queue.pop(turn, None)

    def _is_crowded(self) -> bool:
        # Half is left free, because what is admitted grows when it is decoded.
        return self.load.requests >= self.max_requests or 2 * self.load.size >= self.max_bytes

    def _call_next(self, count: int) -> None:
        for turn in list(islice(self._queue, count)):
            del self._queue[turn]
            turn.set_result(None)

    @contextmanager
    def hold(self, agent_id: str, size: int) -> Iterator["Hold"]:
        self.change(agent_id, 1, size)
        hold = Hold(self, agent_id, size)
        try:
            yield hold
        finally:
            self.change(agent_id, -1, -hold.size)

    def change(self, agent_id: str, requests: int, size: int) -> None:
        own = self._by_agent.get(agent_id) or Load()
        # An agent's only request may outgrow its share, or a large batch could never pass.
        own_shares = _SHARES if own.requests + requests > 1 else 1
        for load, shares in ((self.load, 1), (own, own_shares)):
            too_many = requests > 0 and (load.requests + requests) * shares > self.max_requests
            if too_many or (size > 0 and (load.size + size) * shares > self.max_bytes):
                raise RejectedError(Refusal.AT_CAPACITY, "the gateway is handling all that it can")
        for load in (self.load, own):
            load.requests += requests
            load.size += size
        self._by_agent[agent_id] = own
        if not own.requests:
            del self._by_agent[agent_id]
        if min(requests, size) < 0 and not self._is_crowded():
            self._call_next(2)

    async def drain(self) -> None:
        """Refuse new requests, and wait for those in flight."""
        self.max_requests = 0
        self._call_next(len(self._queue))
        while self.load.requests:
            await asyncio.sleep(0.02)


@dataclass
class Hold:
    """The room that one request takes."""

    capacity: Capacity
    agent_id: str
    size: int

    def resize(self, size: int) -> None:
        self.capacity.change(self.agent_id, 0, size - self.size)
        self.size = size

    async def read_body(self, request: web.Request) -> bytes:
        too_large = f"the body is over the limit of {MAX_BODY_BYTES:,} bytes"
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise RejectedError(Refusal.BODY_TOO_LARGE, too_large)
        body = bytearray()
        # A slow sender soon holds only what it has sent, or a few could reserve the whole gateway.
        lapse = asyncio.get_running_loop().call_later(_RESERVATION_SECONDS, lambda: self.resize(len(body)))
        try:
            async with asyncio.timeout(self.capacity.read_seconds):
                async for chunk in request.content.iter_any():
                    if (size := len(body) + len(chunk)) > MAX_BODY_BYTES:
                        raise RejectedError(Refusal.BODY_TOO_LARGE, too_large)
                    if size > self.size:
                        self.resize(size)
                    body += chunk
        except (OSError, HttpProcessingError, web.RequestPayloadError):  # TimeoutError is an OSError.
            raise RejectedError(Refusal.UNREADABLE_BODY, "the body did not arrive whole, in time") from None
        finally:
            lapse.cancel()
        self.resize(len(body))
        return bytes(body)
