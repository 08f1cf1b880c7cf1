"""The one declaration of each kind's fields, limits and identity.

Decoders, checks and the JSON Schema are derived from it. The .proto files and the table columns are
tested against it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

from stocktake.times import DAY, MINUTE, parse_time

MAX_ITEMS = 10_000
MAX_RECORD_BYTES = 4 << 20
MAX_CLOCK_SKEW = 5 * MINUTE
BUCKET_SHIFT = 2  # A package's bucket is the first byte of its item_id, shifted right by this.
# What ClickHouse's DateTime64(9) can hold.
EARLIEST_TIME = parse_time("1900-01-01T00:00:00Z")
LATEST_TIME = parse_time("2262-04-11T23:47:16Z")

# An item as JSON has it: enums in lower case, times in RFC 3339, absent fields left out.
Item = dict[str, Any]


class Type(Enum):
    TEXT = auto()
    UINT32 = auto()
    UINT64 = auto()
    TIME = auto()
    ENUM = auto()
    TEXT_LIST = auto()
    ADDRESS_LIST = auto()


LIST_TYPES = (Type.TEXT_LIST, Type.ADDRESS_LIST)
LARGEST = {Type.UINT32: 2**32 - 1, Type.UINT64: 2**64 - 1}


@dataclass(frozen=True)
class Field:
    name: str
    type: Type = Type.TEXT
    max_bytes: int = 0  # Of the text, or of each text in a list.
    max_count: int = 0
    required: bool = False
    choices: tuple[str, ...] = ()  # In the order of their wire numbers, from 1.
    restless: bool = False  # Moves by itself, so history does not call it a change.


@dataclass(frozen=True)
class Kind:
    number: int
    name: str
    fields: tuple[Field, ...]  # In the order of their wire numbers, from 1.
    # The parts of `item_id`. Where a part lists several fields, it is the first that is filled.
    identity: tuple[tuple[str, ...], ...] = ()
    variant: str | None = None  # The field that tells apart items of one id in one record.
    retention: int = 365 * DAY
    has_history: bool = True

    def __hash__(self) -> int:
        return self.number

    @property
    def max_items(self) -> int:
        return MAX_ITEMS if self.identity else 1

    @cached_property
    def time_field(self) -> str | None:
        """No kind has two times, and the one it has is what sets apart hosts that are otherwise alike."""
        return next((field.name for field in self.fields if field.type is Type.TIME), None)

    @property
    def is_identified_by_time(self) -> bool:
        return any(self.time_field in part for part in self.identity)

    @cached_property
    def shared_fields(self) -> tuple[Field, ...]:
        return tuple(field for field in self.fields if field.type is not Type.TIME)

    def identify(self, item: Mapping[str, Any]) -> tuple[Any, ...]:
        """Return a key that is equal for two items exactly when their `item_id` is."""
        return tuple(next((item[name] for name in part if item.get(name)), "") for part in self.identity)


def _text(name: str, max_bytes: int) -> Field:
    return Field(name, Type.TEXT, max_bytes)


_NAME = Field("name", Type.TEXT, 256, required=True)

OPERATING_SYSTEM = Kind(
    1,
    "operating_system",
    (
        _NAME,
        _text("version", 128),
        _text("build", 128),
        _text("platform", 64),
        _text("codename", 64),
        _text("family", 32),
    ),
)
KERNEL = Kind(2, "kernel", (_NAME, _text("release", 128), _text("version", 128), _text("architecture", 32)))
PACKAGE = Kind(
    3,
    "package",
    (
        _NAME,
        _text("version", 128),
        _text("architecture", 32),
        _text("manager", 32),
        _text("source", 256),
        _text("vendor", 256),
        Field("size_bytes", Type.UINT64),
        Field("installed_at", Type.TIME, restless=True),
    ),
    identity=(("name",), ("architecture",), ("manager",)),
    variant="version",
)
SERVICE = Kind(
    4,
    "service",
    (
        _NAME,
        _text("display_name", 256),
        Field("state", Type.ENUM, choices=("running", "stopped", "failed")),
        _text("start_mode", 32),
        _text("path", 4096),
    ),
    identity=(("name",),),
)
NETWORK_INTERFACE = Kind(
    5,
    "network_interface",
    (
        _NAME,
        _text("mac", 64),
        Field("addresses", Type.ADDRESS_LIST, max_bytes=49, max_count=64),
        Field("state", Type.ENUM, choices=("up", "down")),
        Field("mtu", Type.UINT32),
        _text("type", 32),
    ),
    identity=(("name",),),
)
USER = Kind(
    6,
    "user",
    (
        _NAME,
        _text("uid", 192),
        _text("gid", 192),
        _text("home", 4096),
        _text("shell", 4096),
        Field("groups", Type.TEXT_LIST, max_bytes=256, max_count=256),
        Field("last_login", Type.TIME, restless=True),
    ),
    identity=(("uid", "name"),),
    variant="name",
)
HARDWARE = Kind(
    7,
    "hardware",
    (
        _text("cpu_name", 256),
        Field("cpu_cores", Type.UINT32),
        Field("cpu_mhz", Type.UINT32, restless=True),
        Field("memory_total_bytes", Type.UINT64),
        _text("serial", 128),
        _text("vendor", 256),
        _text("model", 256),
    ),
)
PROCESS = Kind(
    8,
    "process",
    (
        Field("pid", Type.UINT32),
        Field("parent_pid", Type.UINT32),
        _NAME,
        _text("path", 4096),
        _text("command_line", 8192),
        _text("user", 256),
        Field("started_at", Type.TIME),
    ),
    identity=(("pid",), ("started_at",)),
    retention=30 * DAY,
    has_history=False,
)

KINDS = {
    kind.name: kind
    for kind in (OPERATING_SYSTEM, KERNEL, PACKAGE, SERVICE, NETWORK_INTERFACE, USER, HARDWARE, PROCESS)
}
