"""Read records to send: checked as the worker checks them, with each scan kept or dropped whole."""

import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import msgspec
from msgspec import structs

from stocktake.errors import RefusedError
from stocktake.inventory import json_form
from stocktake.inventory.contents import check_items
from stocktake.inventory.record import SNAPSHOT, Reason, Record, check_sendable, violation
from stocktake.sources.json_values import Value
from stocktake.times import parse_time

DEFAULT_TENANT = "default"

# Tenant, agent, kind and time: the records that share these are the parts of one scan.
Scan = tuple[str, str, str, int | None]

_SCAN_FIELDS = [
    re.compile(rf'"{name}"\s*:\s*"([^"]*)"') for name in ("tenant_id", "agent_id", "kind", "collected_at")
]


@dataclass
class Parcel:
    place: str
    scan: Scan | None
    record: Record | None = None
    value: bytes = b""
    refusal: RefusedError | None = None


class Outbox:
    def __init__(self, *, agent: str | None, tenant: str | None, only_agent: str | None = None) -> None:
        """`agent` and `tenant` fill in what a record lacks. With `only_agent`, others are refused."""
        self._agent = only_agent or agent or ""
        self._tenant = tenant or DEFAULT_TENANT
        self._only_agent = only_agent
        self._broken_scans: dict[Scan | None, str] = {}

    def open(self, name: str, found: Value) -> Parcel:
        place = f"{name}:{found.line}"
        try:
            record = self._read(found)
            value = json_form.encode(record)
            check_sendable(record, len(value), time.time_ns())
        except RefusedError as refusal:
            return Parcel(place, self._guess_scan(found.text), refusal=refusal)
        origin = record.origin
        return Parcel(
            place, (origin.tenant_id, origin.agent_id, record.kind, record.collected_at), record, value
        )

    def drop_broken_scans(self, parcels: list[Parcel]) -> None:
        """A snapshot without one of its parts would retire all that the part named."""
        for parcel in parcels:
            if parcel.refusal and parcel.scan:
                self._broken_scans.setdefault(parcel.scan, parcel.place)
        for parcel in parcels:
            if not parcel.refusal and (place := self._broken_scans.get(parcel.scan)):
                parcel.refusal = violation("", f"is part of the same scan as {place}, which was refused")

    def _read(self, found: Value) -> Record:
        if found.problem:
            raise RefusedError(Reason.UNDECODABLE, "", found.problem)
        try:
            text = found.text.encode()
            record = json_form.decode(msgspec.json.format(text, indent=-1) if b"\n" in text else text)
        except UnicodeEncodeError:
            raise RefusedError(
                Reason.UNDECODABLE, "", "holds text that is not UTF-8; save it as UTF-8"
            ) from None
        except json_form.DECODE_ERRORS as error:
            raise json_form.refusal(error) from None
        origin = record.origin
        if self._only_agent and origin.agent_id not in ("", self._only_agent):
            raise violation("origin.agent_id", f"is not {self._only_agent}, whose certificate this is")
        filled = structs.replace(
            origin, agent_id=origin.agent_id or self._agent, tenant_id=origin.tenant_id or self._tenant
        )
        return structs.replace(record, origin=filled)

    def _guess_scan(self, text: str) -> Scan | None:
        """Which scan a refused record was meant for, even if it is not JSON."""
        tenant, agent, kind, at = (
            found[1] if (found := field.search(text)) else "" for field in _SCAN_FIELDS
        )
        with suppress(ValueError):
            return tenant or self._tenant, agent or self._agent, kind, parse_time(at)
        return None


def checked(parcels: list[Parcel]) -> list[Parcel]:
    """Refuse the parcels whose items are bad."""
    opened = [(parcel, parcel.record) for parcel in parcels if parcel.record]
    for (parcel, _), refusal in zip(opened, check_items([record for _, record in opened]), strict=True):
        parcel.refusal = refusal
    return parcels


def waves(parcels: Iterable[Parcel]) -> Iterator[list[Parcel]]:
    """Cut before each snapshot that has other parts on their way, since it must wait for them to arrive."""
    wave: list[Parcel] = []
    on_their_way: set[Scan | None] = set()
    for parcel in parcels:
        if parcel.record and parcel.record.mode == SNAPSHOT and parcel.scan in on_their_way:
            yield wave
            wave, on_their_way = [], set()
        wave.append(parcel)
        on_their_way.add(parcel.scan)
    if wave:
        yield wave
