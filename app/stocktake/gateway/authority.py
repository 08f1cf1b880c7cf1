"""The certificate authority that signs for agents and for the gateway."""

import ipaddress
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.asymmetric.types import (
    CertificateIssuerPrivateKeyTypes,
    CertificatePublicKeyTypes,
)
from cryptography.x509.oid import ExtendedKeyUsageOID
from filelock import FileLock

from stocktake.errors import InputError, SettingsError
from stocktake.gateway.certificates import (
    CA_CERTIFICATE,
    identify,
    key_pem,
    new_key,
    pem,
    read_certificates,
    read_key,
    subject,
)
from stocktake.gateway.files import write_files
from stocktake.times import DAY, SECOND, to_datetime

DIRECTORY = "ca"  # Under the home.
_CA_KEY = "ca.key"
_CA_LIFETIME = 20 * 365 * DAY
_BACKDATING = DAY  # So that a host with a slow clock can use a new certificate at once.


@dataclass(frozen=True)
class Authority:
    certificates: list[x509.Certificate]  # Its own first, then any that its file also holds.
    key: CertificateIssuerPrivateKeyTypes

    def certify_agent(
        self, agent_id: str, key: CertificatePublicKeyTypes, *, after: int = 0, lifetime: int | None = None
    ) -> x509.Certificate:
        """The gate orders an agent's certificates by their start, so this one starts later than `after`."""
        now = time.time_ns()
        builder = self._leaf(
            agent_id, key, max(now - _BACKDATING, after + SECOND), lifetime and now + lifetime
        )
        # Only for clients, or an agent named like the gateway could pose as it.
        usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
        return _sign(builder.add_extension(usage, critical=False), self.key)

    def certify_gateway(self, names: Sequence[str], key: CertificatePublicKeyTypes) -> x509.Certificate:
        builder = (
            self._leaf("Stocktake gateway", key, time.time_ns() - _BACKDATING, None)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(x509.SubjectAlternativeName(map(_host_name, names)), critical=False)
        )
        return _sign(builder, self.key)

    def _leaf(
        self, name: str, key: CertificatePublicKeyTypes, start: int, end: int | None
    ) -> x509.CertificateBuilder:
        own = self.certificates[0]
        own_end = identify(own).valid_until
        try:
            key_id = own.extensions.get_extension_for_class(x509.SubjectKeyIdentifier).value
        except x509.ExtensionNotFound:
            key_id = x509.SubjectKeyIdentifier.from_public_key(own.public_key())
        return _builder(subject(name), own.subject, key, start, min(end or own_end, own_end)).add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(key_id), critical=False
        )


def authority_files(home: Path, certificate: Path | None, key: Path | None) -> tuple[Path, Path]:
    """Return the operator's own files, or else the home's, which are made on first use."""
    if certificate and key:
        return certificate, key
    if certificate or key:
        raise SettingsError("give both --ca-cert and --ca-key, or neither")
    directory = home / DIRECTORY
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(directory / "lock"):
        if not (directory / CA_CERTIFICATE).exists():
            _create(directory)
    return directory / CA_CERTIFICATE, directory / _CA_KEY


def load_authority(certificate_file: Path, key_file: Path) -> Authority:
    certificates, key = read_certificates(certificate_file), read_key(key_file)
    own = certificates[0]
    if not any(isinstance(found.value, x509.BasicConstraints) and found.value.ca for found in own.extensions):
        raise InputError(f"{certificate_file}: is not a certificate authority's certificate")
    if identify(own).valid_until <= time.time_ns():
        raise InputError(f"{certificate_file}: expired on {own.not_valid_after_utc.date()}")
    if not isinstance(key, ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey | ed25519.Ed25519PrivateKey):
        raise InputError(f"{key_file}: must be an ECDSA, RSA or Ed25519 key")
    if key.public_key() != own.public_key():
        raise InputError(f"{key_file}: is not the key of {certificate_file}")
    return Authority(certificates, key)


def _create(directory: Path) -> None:
    key, now = new_key(), time.time_ns()
    name = subject(f"Stocktake CA {secrets.token_hex(4)}")
    builder = _builder(name, name, key.public_key(), now - _BACKDATING, now + _CA_LIFETIME, is_ca=True)
    write_files(directory, {_CA_KEY: key_pem(key), CA_CERTIFICATE: pem(_sign(builder, key))})


def _builder(
    name: x509.Name,
    issuer: x509.Name,
    key: CertificatePublicKeyTypes,
    start: int,
    end: int,
    *,
    is_ca: bool = False,
) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(
        digital_signature=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=is_ca,
        crl_sign=is_ca,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder(issuer, name, key, x509.random_serial_number())
        .not_valid_before(to_datetime(start))
        .not_valid_after(to_datetime(end))
        .add_extension(x509.BasicConstraints(ca=is_ca, path_length=0 if is_ca else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )


def _sign(builder: x509.CertificateBuilder, key: CertificateIssuerPrivateKeyTypes) -> x509.Certificate:
    return builder.sign(key, None if isinstance(key, ed25519.Ed25519PrivateKey) else hashes.SHA256())


def _host_name(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        if not name or not name.isascii() or any(character in name for character in ":/ "):
            raise SettingsError(f"--name {name}: write a host name or an IP address, with no port") from None
        return x509.DNSName(name)
