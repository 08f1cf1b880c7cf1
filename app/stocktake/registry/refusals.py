"""Why a bundle is refused, and at which of the contract's apply steps."""

from enum import StrEnum

from stocktake.errors import RefusedError


class Reason(StrEnum):
    step: int | None  # None for a rule of ours, which the contract does not number.

    def __new__(cls, code: str, step: int | None = None) -> "Reason":
        reason = str.__new__(cls, code)
        reason._value_, reason.step = code, step
        return reason

    JSON = "json", 1
    DUPLICATE_KEY = "duplicate_key", 1
    UNKNOWN_FIELD = "unknown_field", 1
    MISSING_FIELD = "missing_field", 1
    FIELD_TYPE = "field_type", 1
    TIMESTAMP = "timestamp", 1
    SCHEMA_VERSION = "schema_version", 2
    EVENT_COUNT = "event_count", 2
    BUNDLE_HASH = "bundle_hash", 2
    BUNDLE_ID = "bundle_id", 2
    PAYLOAD_HASH = "payload_hash", 3
    MERKLE_LEAF_HASH = "merkle_leaf_hash", 3
    EVENT_HASH = "event_hash", 3
    EVENT_ID = "event_id", 3
    TENANT = "tenant", 4
    DUPLICATE_EVENT = "duplicate_event", 5
    ORDER = "order", 6
    CHAIN = "chain", 6
    FORK = "fork", 7
    SECOND_GENESIS = "second_genesis", 7
    MISSING_PREDECESSOR = "missing_predecessor", 8
    TOO_LARGE = "too_large"
    UNSTORABLE = "unstorable"
    UNEXPECTED_TENANT = "unexpected_tenant"
    UNEXPECTED_BUNDLE = "unexpected_bundle"


class BundleRefusedError(RefusedError):
    """A bundle breaks a rule. `where` is a path such as events[3].payload_hash, never a value."""

    def __init__(self, reason: Reason, where: str, rule: str) -> None:
        super().__init__(reason.value, where, rule)
        self.step = reason.step

    def __str__(self) -> str:
        step = f"step {self.step}, " if self.step else ""
        return f"{super().__str__()} ({step}{self.reason})"
