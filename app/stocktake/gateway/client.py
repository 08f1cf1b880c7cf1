"""Send to a gateway with an enrolled agent's credentials."""

import asyncio
import io
import random
import ssl
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import aiohttp
from yarl import URL

from stocktake.errors import RefusedError, SettingsError, SetupError, UnavailableError
from stocktake.gateway import protocol
from stocktake.gateway.batches import encode_batch
from stocktake.gateway.certificates import (
    AGENT_CERTIFICATE,
    AGENT_KEY,
    CA_CERTIFICATE,
    identify,
    read_certificates,
)
from stocktake.gateway.protocol import Refusal, decode_answer
from stocktake.gateway.tls import TlsFiles, context_for
from stocktake.inventory import wire
from stocktake.inventory.record import Encoding, Record, violation
from stocktake.registry.contract import MEDIA_TYPE
from stocktake.times import format_time

_SERVICE = "the gateway"
_BATCH_BYTES = 1 << 20  # Well under the limit, so that a slow link delivers it in the time allowed.
_MAX_ANSWER_BYTES = 64 << 10
_MAX_RETRY_AFTER = 3600
_SMALLER_MAY_PASS = {Refusal.BODY_TOO_LARGE.code, Refusal.BATCH_TOO_LARGE.code, Refusal.MALFORMED.code}
_BAD_BUNDLE = {Refusal.BODY_TOO_LARGE.code, Refusal.INVALID_BUNDLE.code, Refusal.OTHER_TENANT.code}


class BusyError(UnavailableError):
    """The gateway asks to be left alone for longer than the client waits."""

    def __init__(self, cause: str, retry_after: int) -> None:
        super().__init__(_SERVICE, cause)
        self.retry_after = retry_after


class _Pending(NamedTuple):
    place: int
    value: bytes
    encoding: Encoding
    items: int


class GatewayClient:
    """`patience` is how many seconds one request may spend being told to try again."""

    def __init__(self, url: str, credentials: Path, *, patience: float = 60) -> None:
        self._url = _parse_url(url)
        self._patience = patience
        files = TlsFiles(
            *(Path(credentials, name) for name in (AGENT_CERTIFICATE, AGENT_KEY, CA_CERTIFICATE))
        )
        self.identity = identify(read_certificates(files.certificate)[0])
        self.agent_id = self.identity.agent_id
        if self.identity.valid_until < time.time_ns():
            expiry = format_time(self.identity.valid_until)
            raise SetupError(f"{files.certificate} expired at {expiry}; enrol the agent again")
        self._tls = context_for(ssl.PROTOCOL_TLS_CLIENT, files)

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=self._tls, keepalive_timeout=10),
            timeout=aiohttp.ClientTimeout(total=120, connect=30),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def send_records(self, records: Sequence[Record]) -> list[RefusedError | None]:
        """Send them in order. Return, for each, its refusal, or None once the broker holds it."""
        refusals: dict[int, RefusedError] = {}
        pending = []
        for place, record in enumerate(records):
            try:
                if record.origin.agent_id not in ("", self.agent_id):
                    # The gateway's stamp would merge that host into this one.
                    raise violation("origin.agent_id", f"is not {self.agent_id}, whose credentials these are")
                pending.append(
                    _Pending(place, wire.encode(record), record.encoding, len(wire.split_items(record)))
                )
            except RefusedError as refusal:
                refusals[place] = refusal
        for batch in _batches(pending):
            await self._send_batch(batch, refusals)
        return [refusals.get(place) for place in range(len(records))]

    async def send_bundle(self, raw: bytes) -> None:
        """Return once the broker holds the bundle, or raise `RefusedError`."""
        if len(raw) > protocol.MAX_BODY_BYTES:
            rule = f"is over a gateway's limit of {protocol.MAX_BODY_BYTES >> 20} MiB"
            raise RefusedError(Refusal.BODY_TOO_LARGE.code, "bundle", rule)
        if rejection := await self._post(protocol.BUNDLES_ROUTE, raw, MEDIA_TYPE, 1):
            raise _refusal(rejection) if rejection.code in _BAD_BUNDLE else _turned_away(rejection)

    async def _send_batch(self, batch: list[_Pending], refusals: dict[int, RefusedError]) -> None:
        while batch:
            encoding = batch[0].encoding
            body = encode_batch(uuid.uuid4().hex, [each.value for each in batch], encoding)
            if not (
                rejection := await self._post(protocol.INVENTORY_ROUTE, body, encoding.value, len(batch))
            ):
                return
            if rejection.code == Refusal.INVALID_RECORD.code and 0 <= rejection.event_index < len(batch):
                refusals[batch.pop(rejection.event_index).place] = _refusal(rejection)
            elif rejection.code not in _SMALLER_MAY_PASS:
                raise _turned_away(rejection)
            elif len(batch) == 1:
                refusals[batch.pop().place] = _refusal(rejection)
            else:
                await self._send_batch(batch[: len(batch) // 2], refusals)
                batch = batch[len(batch) // 2 :]

    async def _post(self, route: str, body: bytes, media_type: str, count: int) -> Any:
        """Return None if all `count` were acknowledged, or else a Rejection that waiting will not change."""
        deadline = time.monotonic() + self._patience
        while True:
            response, answer = await self._exchange(route, body, media_type)
            if response.status == 200:
                ack = decode_answer(protocol.BATCH_ACK, response.content_type, answer)
                if not (ack.accepted and ack.durable and ack.received == count):
                    raise UnavailableError(_SERVICE, "its answer does not acknowledge all that was sent")
                return None
            rejection = decode_answer(protocol.REJECTION, response.content_type, answer)
            cause = rejection.detail or f"it answered with status {response.status}"
            if (asked := response.headers.get("Retry-After", "")[:9]).isdecimal():
                seconds = min(max(int(asked), 1), _MAX_RETRY_AFTER)
                if time.monotonic() + seconds > deadline:
                    raise BusyError(cause, seconds)
                await asyncio.sleep(seconds + random.random())
            elif not rejection.code or rejection.code == Refusal.UNREADABLE_BODY.code:
                raise UnavailableError(_SERVICE, cause)
            else:
                return rejection

    async def _exchange(
        self, route: str, body: bytes, media_type: str
    ) -> tuple[aiohttp.ClientResponse, bytes]:
        url, headers = self._url / route.lstrip("/"), {"Content-Type": media_type}
        try:
            async with self._session.post(
                url, data=io.BytesIO(body), headers=headers, allow_redirects=False
            ) as response:
                answer = b""
                while chunk := await response.content.read(_MAX_ANSWER_BYTES - len(answer)):
                    answer += chunk
                return response, answer
        except aiohttp.ClientConnectorCertificateError as error:
            problem = getattr(error.certificate_error, "verify_message", error.certificate_error)
            raise SetupError(f"cannot trust the gateway at {self._url}: {problem}") from None
        except aiohttp.ClientConnectorError as error:
            raise UnavailableError(_SERVICE, f"{self._url}: {error.os_error}") from None
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
            # In TLS 1.3 a client learns no more than this when its certificate is refused.
            cause = "it hung up, so either it is stopping or it does not trust this certificate"
            raise UnavailableError(_SERVICE, cause) from None
        except (aiohttp.ClientError, OSError) as error:
            raise UnavailableError(_SERVICE, str(error) or "no answer in time") from None


def _parse_url(text: str) -> URL:
    with suppress(ValueError):
        if (url := URL(text)).scheme == "https" and url.host and not url.user:
            return url
    raise SettingsError("the gateway's URL must look like https://HOST:PORT")


def _batches(pending: list[_Pending]) -> Iterator[list[_Pending]]:
    batch: list[_Pending] = []
    size = items = 0
    for each in pending:
        if batch and (
            each.encoding is not batch[0].encoding
            or len(batch) == protocol.MAX_BATCH_RECORDS
            or items + each.items > protocol.MAX_BATCH_ITEMS
            or size + len(each.value) > _BATCH_BYTES
        ):
            yield batch
            batch, size, items = [], 0, 0
        batch.append(each)
        size += len(each.value)
        items += each.items
    yield batch


def _refusal(rejection: Any) -> RefusedError:
    return RefusedError(rejection.code, rejection.field, rejection.detail)


def _turned_away(rejection: Any) -> SetupError:
    return SetupError(f"the gateway refused: {rejection.detail} ({rejection.code})")
