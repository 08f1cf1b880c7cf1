"""A server's URL, taken apart. No message here repeats any of it, since any part might be a password."""

import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlencode

from stocktake.errors import SettingsError

TLS_OPTIONS = ("ca_file", "cert_file", "key_file")

_HOST = r"(?:\[[0-9A-Fa-f:.]+\]|[\w.%-]+)(?::[0-9]{1,5})?"
_URL = re.compile(
    rf"(?P<scheme>[a-z]+)://(?:(?P<user>[^:/?#]*)(?::(?P<password>[^/?#]*))?@)?"
    rf"(?P<hosts>{_HOST}(?:,{_HOST})*)?(?P<path>/[^?#@]*)?(?:\?(?P<query>[\w.]+=[^#]*))?"
)


@dataclass
class ServerUrl:
    scheme: str
    user: str
    password: str = field(repr=False)
    hosts: list[str]
    path: str
    options: dict[str, str] = field(repr=False)

    def spelled(self) -> str:
        login = quote(self.user, safe="") + (f":{quote(self.password, safe='')}" if self.password else "")
        query = f"?{urlencode(self.options, safe='/', quote_via=quote)}" if self.options else ""
        return f"{self.scheme}://{login}{'@' if login else ''}{','.join(self.hosts)}{self.path}{query}"


def parse_url(url: str, server: str) -> ServerUrl:
    """Take a URL apart, with the password from its `password_file` if it names one."""
    match = _URL.fullmatch(url.strip())
    if not match or any(int(port) > 65_535 for port in re.findall(r":([0-9]+)(?:,|$)", match["hosts"] or "")):
        raise SettingsError(
            f"the URL of {server} must look like SCHEME://USER:PASSWORD@HOST:PORT[,HOST:PORT], "
            "with any / ? # or % in the password percent-encoded"
        )
    part = match.groupdict("")
    options = dict(parse_qsl(part["query"]))
    password = unquote(part["password"])
    if path := options.pop("password_file", None):
        if password:
            raise SettingsError(f"the URL of {server} has both a password and a password_file")
        password = read_secret(path, f"the password_file of {server}")
    hosts = part["hosts"].split(",") if part["hosts"] else []
    return ServerUrl(part["scheme"], unquote(part["user"]), password, hosts, part["path"], options)


def read_secret(path: str, what: str) -> str:
    """The one line of a file, without the line ending that editors add."""
    try:
        secret = Path(path).expanduser().read_text("utf-8-sig").strip("\n")
    except OSError as error:
        raise SettingsError(f"cannot read {what}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SettingsError(f"cannot read {what}: it is not UTF-8") from None
    if not secret or "\n" in secret or "\0" in secret:
        raise SettingsError(f"{what} must hold one line of UTF-8 text")
    return secret


def tls_context(url: ServerUrl, server: str, secure_scheme: str) -> ssl.SSLContext | None:
    """Trust `ca_file`, or else the system's authorities, and present `cert_file`. None means no TLS."""
    authorities, certificate, key = map(url.options.get, TLS_OPTIONS)
    if url.scheme != secure_scheme:
        if authorities or certificate or key:
            raise SettingsError(
                f"the URL of {server} names TLS files, so it must start with {secure_scheme}://"
            )
        return None
    if key and not certificate:
        raise SettingsError(f"the URL of {server} has a key_file but no cert_file")
    option = "ca_file"
    try:
        context = ssl.create_default_context(cafile=authorities)
        option = "cert_file and key_file"
        if certificate:
            context.load_cert_chain(certificate, key, password="")  # Or OpenSSL would prompt for one.
    except OSError as error:
        cause = "expected unencrypted PEM" if isinstance(error, ssl.SSLError) else error.strerror
        raise SettingsError(f"cannot use the {option} of {server}: {cause}") from None
    return context
