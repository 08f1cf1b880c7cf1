"""Who may send, and how often."""

import time
from collections import OrderedDict

from stocktake.gateway.certificates import Identity
from stocktake.gateway.protocol import Refusal, RejectedError
from stocktake.streams.roster import Admission, Roster
from stocktake.times import MINUTE

REPLACED_GRACE = MINUTE


def admit(identity: Identity, roster: Roster, now: int) -> Admission:
    """Return the sender's roster entry. This runs on every request, so it reaches open connections."""
    if not identity.agent_id:
        raise RejectedError(Refusal.UNAUTHENTICATED, "the certificate's common name is not an agent id")
    if now > identity.valid_until:
        raise RejectedError(Refusal.UNAUTHENTICATED, "the certificate has expired")
    if not roster.is_fresh:
        raise RejectedError(Refusal.ROSTER_STALE, "the gateway cannot confirm that its roster is current")
    if not (entry := roster.entries.get(identity.agent_id)):
        raise RejectedError(Refusal.NOT_REGISTERED, "the agent is not enrolled")
    if not entry.may_send:
        raise RejectedError(Refusal.NOT_ADMITTED, f"the agent is {entry.state}")
    if entry.is_bound_to(identity.fingerprint):
        return entry
    if identity.fingerprint == entry.replaced_fingerprint:
        if now < entry.replaced_at + REPLACED_GRACE:
            return entry
    elif identity.valid_from >= entry.issued_at:
        raise RejectedError(Refusal.ROSTER_BEHIND, "the roster does not list this certificate yet")
    raise RejectedError(Refusal.CERTIFICATE_REPLACED, "the agent was enrolled again with a newer certificate")


class RateLimiter:
    """A token bucket for each of the agents heard from last."""

    def __init__(self, per_second: float = 200, burst: int = 400, tracked: int = 10_000) -> None:
        self._per_second = per_second
        self._burst = burst
        self._tracked = tracked
        self._buckets: OrderedDict[str, tuple[float, float]] = OrderedDict()

    def take(self, agent_id: str) -> None:
        now = time.monotonic()
        tokens, then = self._buckets.pop(agent_id, (self._burst, now))
        tokens = min(self._burst, tokens + (now - then) * self._per_second)
        self._buckets[agent_id] = (tokens - 1 if tokens >= 1 else tokens, now)
        if len(self._buckets) > self._tracked:
            self._buckets.popitem(last=False)
        if tokens < 1:
            raise RejectedError(Refusal.RATE_LIMITED, f"more than {self._per_second:g} requests a second")
