"""Both ends of the connection: TLS 1.3, and each checks the other's certificate."""

import hashlib
import logging
import ssl
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from stocktake.errors import InputError
from stocktake.gateway.authority import Authority
from stocktake.gateway.certificates import key_pem, new_key, pem, read_certificates, read_key
from stocktake.gateway.files import write_files

LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")

log = logging.getLogger(__name__)


class TlsFiles(NamedTuple):
    certificate: Path
    key: Path
    ca: Path  # What the other end's certificate must be signed by.


def context_for(protocol: ssl._SSLMethod, files: TlsFiles) -> ssl.SSLContext:
    # Read here first: OpenSSL's errors name no file, and it would prompt for an encrypted key.
    if read_key(files.key).public_key() != read_certificates(files.certificate)[0].public_key():
        raise InputError(f"{files.key}: is not the key of {files.certificate}")
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_mode = ssl.CERT_REQUIRED
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # The CA may be an intermediate one.
    context.hostname_checks_common_name = False  # Common names are agent ids.
    context.load_verify_locations(cadata=pem(*read_certificates(files.ca)).decode())
    context.load_cert_chain(files.certificate, files.key)
    return context


def server_context(files: TlsFiles) -> ssl.SSLContext:
    """Return a context that reads the files again at the first handshake after they change."""

    def versions() -> list[tuple[int, int]]:
        return [(status.st_ino, status.st_ctime_ns) for status in map(Path.stat, files)]

    def load() -> ssl.SSLContext:
        context = context_for(ssl.PROTOCOL_TLS_SERVER, files)
        context.num_tickets = 0  # A resumed session would skip the check against the current CA.
        return context

    seen = versions()
    listening = current = load()

    def use_current(connection: ssl.SSLSocket | ssl.SSLObject, _name: str | None, _context: object) -> None:
        nonlocal seen, current
        try:
            if (found := versions()) != seen:
                seen = found
                current = load()
                log.info("read the changed certificate files")
        except (InputError, OSError) as error:  # Usual between the writes of a key and its certificate.
            log.warning("keeping the previous certificates: %s", error)
        connection.context = current

    listening.sni_callback = use_current  # Called for clients that send no name, too.
    return listening


def issue_gateway_certificate(authority: Authority, names: Sequence[str], directory: Path) -> Path:
    """Write a new key and certificate as one file, and return its path."""
    key, names = new_key(), sorted({*names, *LOOPBACK_NAMES})
    certificate = authority.certify_gateway(names, key.public_key())
    # Gateways that share a home must not replace each other's names, or CAs.
    purpose = hashlib.sha256(" ".join(names).encode() + pem(*authority.certificates)).hexdigest()
    path = directory / f"{purpose[:12]}.pem"
    write_files(directory, {path.name: key_pem(key) + pem(certificate, authority.certificates[0])})
    return path
