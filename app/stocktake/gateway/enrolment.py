"""Change the roster: enrol an agent with a new certificate, or revoke it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cryptography import x509

from stocktake.errors import InputError
from stocktake.gateway.authority import Authority
from stocktake.gateway.certificates import (
    AGENT_CERTIFICATE,
    AGENT_KEY,
    CA_CERTIFICATE,
    check_agent_id,
    identify,
    key_pem,
    new_key,
    pem,
    read_certificates,
)
from stocktake.gateway.files import staged
from stocktake.inventory.record import ID
from stocktake.streams.roster import ACTIVE, BLOCKED, REVOKED, Admission, publish_admissions, read_roster


@dataclass(frozen=True)
class Application:
    agent_id: str
    tenant_id: str
    may_send_bundles: bool = False
    lifetime: int | None = None
    request: x509.CertificateSigningRequest | None = None

    def __post_init__(self) -> None:
        check_agent_id(self.agent_id)
        if not ID.fullmatch(self.tenant_id):
            raise InputError(
                "the tenant must be 1 to 64 letters, digits, '.', '_', ':' or '-', "
                "starting with a letter or digit"
            )


def grant(
    authority: Authority, application: Application, previous: Admission | None
) -> tuple[Admission, dict[str, bytes]]:
    """Return the agent's next roster entry, and the files of its credentials."""
    previous = previous or Admission(application.agent_id)
    files = {}
    if application.request:
        public_key = application.request.public_key()
    else:
        key = new_key()
        public_key, files[AGENT_KEY] = key.public_key(), key_pem(key)
    certificate = authority.certify_agent(
        application.agent_id, public_key, after=previous.issued_at, lifetime=application.lifetime
    )
    files[CA_CERTIFICATE] = pem(*authority.certificates)
    files[AGENT_CERTIFICATE] = pem(certificate, authority.certificates[0])
    identity = identify(certificate)
    entry = replace(
        _next_revision(previous),
        tenant_id=application.tenant_id,
        state=ACTIVE,
        fingerprint=identity.fingerprint,
        issued_at=identity.valid_from,
        may_send_bundles=application.may_send_bundles,
        expires_at=identity.valid_until,
    )
    # The old certificate's last minute must not give it anything that it did not have.
    if replace(previous, fingerprint=entry.fingerprint).grant == entry.grant:
        entry = replace(entry, replaced_fingerprint=previous.fingerprint, replaced_at=entry.changed_at)
    return entry, files


async def enroll(
    broker: str, authority: Authority, application: Application, output: Path
) -> Admission | None:
    """Return the entry that was replaced. `output` changes only once the roster has."""
    if (existing := output / AGENT_CERTIFICATE).exists():
        holder = identify(read_certificates(existing)[0]).agent_id
        if holder != application.agent_id:
            raise InputError(f"{output}: holds the credentials of {holder}; choose another directory")
    previous = (await read_roster(broker)).get(application.agent_id)
    entry, files = grant(authority, application, previous)
    with staged(output, files):
        await publish_admissions(broker, [entry])
    return previous


async def revoke(broker: str, agent_ids: Sequence[str]) -> None:
    roster = await read_roster(broker)
    if unknown := [agent_id for agent_id in agent_ids if agent_id not in roster]:
        raise InputError(f"not enrolled: {', '.join(unknown)}. Nothing was revoked")
    entries = [_next_revision(roster[agent_id]) for agent_id in dict.fromkeys(agent_ids)]
    await publish_admissions(
        broker, (replace(entry, state=REVOKED, tenant_id=entry.tenant_id or BLOCKED) for entry in entries)
    )


def _next_revision(entry: Admission) -> Admission:
    # From the clock, so that two operators who read the same entry do not write the same revision.
    now = time.time_ns()
    revision = max(entry.revision + 1, now // 1000)
    return replace(entry, revision=revision, changed_at=now, replaced_fingerprint="", replaced_at=0)
