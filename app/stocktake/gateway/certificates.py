"""Read and describe keys, certificates and signing requests."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.x509.oid import NameOID

from stocktake.errors import InputError
from stocktake.inventory.record import AGENT_ID, AGENT_ID_RULE
from stocktake.times import from_datetime

AGENT_CERTIFICATE, AGENT_KEY, AGENT_REQUEST = "agent.crt", "agent.key", "agent.csr"
CA_CERTIFICATE = "ca.crt"
_MAX_PEM_BYTES = 1 << 20
_MIN_RSA_BITS = 2048

_Parsed = TypeVar("_Parsed")


class Identity(NamedTuple):
    """What the gate needs from a certificate."""

    agent_id: str  # Empty unless the subject has exactly one common name, and that is an agent id.
    fingerprint: str
    valid_from: int
    valid_until: int


def identify(certificate: x509.Certificate) -> Identity:
    names = [str(name.value) for name in certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)]
    return Identity(
        names[0] if len(names) == 1 and AGENT_ID.fullmatch(names[0]) else "",
        certificate.fingerprint(hashes.SHA256()).hex(),
        from_datetime(certificate.not_valid_before_utc),
        from_datetime(certificate.not_valid_after_utc),
    )


def subject(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def check_agent_id(agent_id: str) -> None:
    if not AGENT_ID.fullmatch(agent_id):
        raise InputError(f"the agent id {AGENT_ID_RULE}")


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def new_request(agent_id: str) -> dict[str, bytes]:
    """Return the files of a new key and of a request to certify it."""
    check_agent_id(agent_id)
    key = new_key()
    request = x509.CertificateSigningRequestBuilder(subject(agent_id)).sign(key, hashes.SHA256())
    return {AGENT_KEY: key_pem(key), AGENT_REQUEST: pem(request)}


def pem(*documents: x509.Certificate | x509.CertificateSigningRequest) -> bytes:
    return b"".join(document.public_bytes(serialization.Encoding.PEM) for document in documents)


def key_pem(key: PrivateKeyTypes) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def read_certificates(path: Path) -> list[x509.Certificate]:
    return _read(path, x509.load_pem_x509_certificates, "a certificate")


def read_key(path: Path) -> PrivateKeyTypes:
    return _read(path, lambda text: serialization.load_pem_private_key(text, None), "an unencrypted key")


def read_request(path: Path) -> x509.CertificateSigningRequest:
    request = _read(path, x509.load_pem_x509_csr, "a certificate signing request")
    if not request.is_signature_valid:
        raise InputError(f"{path}: is not signed by its own key")
    if isinstance(key := request.public_key(), rsa.RSAPublicKey) and key.key_size < _MIN_RSA_BITS:
        raise InputError(f"{path}: its RSA key is shorter than {_MIN_RSA_BITS} bits")
    return request


def _read(path: Path, parse: Callable[[bytes], _Parsed], expected: str) -> _Parsed:
    with path.open("rb") as file:
        text = file.read(_MAX_PEM_BYTES)
    try:
        return parse(text)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise InputError(f"{path}: is not {expected} in PEM form, saved as ASCII or UTF-8") from None
