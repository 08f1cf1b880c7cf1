"""How values are written, whether they were read from a host or from its osquery log."""

import ipaddress

# Files of a package are on the disk in all of these. An upgrade passes through them, and may stop in one.
_DPKG_PRESENT = (
    "installed",
    "triggers-pending",
    "triggers-awaited",
    "half-configured",
    "unpacked",
    "half-installed",
)
SYSTEMD_STATES = {
    "active": "running",
    "reloading": "running",
    "refreshing": "running",
    "inactive": "stopped",
    "failed": "failed",
}
RPM_KEY = "gpg-pubkey"  # rpm lists each trusted signing key as a package of this name.


def whole_number(text: str) -> int:
    """Anything but a plain number is 0, which an item leaves out."""
    return int(text) if text.isascii() and text.isdigit() and len(text) <= 20 else 0


def is_dpkg_present(status: str) -> bool:
    """Only the last word tells the state. The first (hold, purge) is what someone wants next."""
    return status.rpartition(" ")[2] in _DPKG_PRESENT


def rpm_version(epoch: int, version: str, release: str) -> str:
    return version and f"{f'{epoch}:' if epoch else ''}{version}{f'-{release}' if release else ''}"


def rpm_source(file_name: str) -> str:
    """The name in NAME-VERSION-RELEASE.src.rpm."""
    return file_name.rsplit("-", 2)[0] if file_name.endswith(".rpm") else file_name


def portage_package(name: str, version: str) -> dict[str, str]:
    """The source is the name without its category, so that `find` matches either."""
    return {"name": name, "version": version, "manager": "portage", "source": name.partition("/")[2]}


def os_family(platform: str, like: str) -> str:
    return (like.split() or [platform])[0]


def address_with_prefix(address: str, netmask: str | None) -> str:
    """Drop the zone, which only repeats the interface and cannot stand beside a prefix length."""
    address = address.partition("%")[0]
    try:
        return f"{address}/{int(ipaddress.ip_address(netmask or '')).bit_count()}"
    except ValueError:
        return address
