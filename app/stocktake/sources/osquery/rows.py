"""What a row of each osquery table says, in an item's terms. None means that it is no such item."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from stocktake.sources.host import spelling
from stocktake.sources.host.spelling import whole_number
from stocktake.times import SECOND, from_datetime

Row = Mapping[str, str]  # Holds every column that its table reads, empty if the query left it out.
Found = dict[str, Any] | None

_KERNEL_HINTS = {
    "Windows": re.compile(r"ntoskrnl|^[a-z]:\\", re.IGNORECASE),
    "Darwin": re.compile(r"System.Library|kernelcache|kernelcollection", re.IGNORECASE),
    "Linux": re.compile(r"vmlinu[xz]|\broot=|\bconsole=|^\d+\.\d+\.\d+[-+]"),
}
_WINDOWS_STATES = {"RUNNING": "running", "STOPPED": "stopped"}
# Linux gives ARP hardware types, macOS and Windows give IANA's. These mean one thing in practice.
_LINK_TYPES = {"1": "ethernet", "6": "ethernet", "24": "loopback", "71": "wlan", "772": "loopback"}
_WINDOWS_CONNECTED = "2"


def os_version(row: Row) -> Found:
    return {
        "name": row["name"],
        "version": row["version"] or ".".join(filter(None, (row["major"], row["minor"]))),
        "build": row["build"],
        "platform": row["platform"],
        "codename": row["codename"],
        "family": spelling.os_family(row["platform"], row["platform_like"]),
    }


def kernel_info(row: Row) -> Found:
    """The table does not name the kernel, but its path and arguments give it away."""
    texts = (row["path"], row["arguments"], row["version"])
    names = (name for name, hint in _KERNEL_HINTS.items() if any(map(hint.search, texts)))
    return {"name": next(names, "kernel"), "release": row["version"]}


def system_info(row: Row) -> Found:
    return {
        "cpu_name": row["cpu_brand"].strip("\0 "),
        "cpu_cores": whole_number(row["cpu_physical_cores"]) or whole_number(row["cpu_logical_cores"]),
        "memory_total_bytes": whole_number(row["physical_memory"]),
        "serial": row["hardware_serial"].strip(),
        "vendor": row["hardware_vendor"].strip(),
        "model": row["hardware_model"].strip(),
    }


def deb_packages(row: Row) -> Found:
    if row["status"] and not spelling.is_dpkg_present(row["status"]):
        return None
    name, _, architecture = row["name"].partition(":")
    return {
        "name": name,
        "version": row["version"],
        "architecture": row["arch"] or architecture,
        "manager": "dpkg",
        "source": row["source"],
        "vendor": row["maintainer"],
        "size_bytes": whole_number(row["size"]) * 1024,  # dpkg's KiB, though the schema says bytes.
    }


def rpm_packages(row: Row) -> Found:
    if row["name"] == spelling.RPM_KEY:
        return None
    return {
        "name": row["name"],
        "version": spelling.rpm_version(whole_number(row["epoch"]), row["version"], row["release"]),
        "architecture": row["arch"],
        "manager": "rpm",
        "source": spelling.rpm_source(row["source"]),
        "vendor": row["vendor"],
        "size_bytes": whole_number(row["size"]),
    }


def python_packages(row: Row) -> Found:
    """Chocolatey's table has the same columns, so only the path tells its rows apart."""
    path = row["path"].lower()
    is_chocolatey = not row["directory"] and (path.endswith(".nuspec") or "\\chocolatey\\lib\\" in path)
    return _package(row["name"], row["version"], "chocolatey" if is_chocolatey else "pypi", row["author"])


def npm_packages(row: Row) -> Found:
    return _package(row["name"], row["version"], "npm", row["author"])


def homebrew_packages(row: Row) -> Found:
    return _package(row["name"], row["version"], "homebrew")


def portage_packages(row: Row) -> Found:
    return spelling.portage_package(row["package"], row["version"])


def apps(row: Row) -> Found:
    name = row["name"].removesuffix(".app") or row["bundle_name"] or row["bundle_identifier"]
    version = row["bundle_short_version"] or row["bundle_version"]
    return _package(name, version, "macos") | {"source": row["bundle_identifier"]}


def programs(row: Row) -> Found:
    if not row["name"]:  # The registry holds many such leftovers, which Windows does not list either.
        return None
    found = _package(row["name"], row["version"], "windows", row["publisher"])
    return found | {"installed_at": _compact_date(row["install_date"])}


def systemd_units(row: Row) -> Found:
    is_absent = row["load_state"] == "not-found" and row["active_state"] in ("", "inactive")
    if is_absent or not row["id"].endswith(".service"):
        return None
    return {
        "name": row["id"].removesuffix(".service"),
        "display_name": row["description"],
        "state": spelling.SYSTEMD_STATES.get(row["active_state"]),
        "start_mode": row["unit_file_state"],
        "path": row["fragment_path"],
    }


def services(row: Row) -> Found:
    # The column is a whole command line, whose arguments can hold secrets.
    program = re.match(r'"([^"]*)|(.*?\.(?:exe|sys))\b|(\S*)', row["path"], re.IGNORECASE)
    return {
        "name": row["name"],
        "display_name": row["display_name"],
        "state": _WINDOWS_STATES.get(row["status"].upper()),
        "start_mode": row["start_type"].lower(),
        "path": program and "".join(program.groups("")),
    }


def launchd(row: Row) -> Found:
    at_load = "enabled" if row["run_at_load"] in ("1", "true") else "on_demand"
    return {
        "name": row["label"] or row["name"].removesuffix(".plist"),
        "start_mode": "disabled" if row["disabled"] in ("1", "true") else at_load,
        "path": row["path"],
    }


def interfaces(row: Row) -> Found:
    """A row of interface_details, of interface_addresses, or of the two joined."""
    state = None
    if row["connection_status"]:
        state = "up" if row["connection_status"] == _WINDOWS_CONNECTED else "down"
    elif row["flags"].isdigit() and not row["interface"].isdigit():  # Windows numbers its interfaces.
        state = "up" if whole_number(row["flags"]) & 1 else "down"
    return {
        "name": row["interface"].partition(":")[0],  # eth0:1 labels an address of eth0.
        "mac": row["mac"],
        "addresses": [spelling.address_with_prefix(row["address"], row["mask"])],
        "state": state,
        "mtu": whole_number(row["mtu"]),
        "type": _LINK_TYPES.get(row["type"]),
    }


def users(row: Row) -> Found:
    # A Windows uid is only the SID's last part, which accounts of different domains share.
    sid = row["uuid"] if row["uuid"].startswith("S-1-") else ""
    if sid and not row["username"]:
        row = {**row, "username": sid}
    return {
        "name": row["username"],
        "uid": sid or _unsigned(row["uid"]),
        "gid": _unsigned(row["gid"]),
        "home": row["directory"],
        "shell": row["shell"],
        "groups": [row["groupname"]],
    }


def processes(row: Row) -> Found:
    return {
        "pid": whole_number(row["pid"]),
        "parent_pid": whole_number(row["parent"]),
        "name": row["name"] or re.split(r"[/\\]", row["path"])[-1] or row["pid"],
        "path": row["path"],
        "command_line": row.get("cmdline"),
        "user": row["username"] or _unsigned(row["uid"]),
        "started_at": _start_time(whole_number(row["start_time"])),
    }


def _package(name: str, version: str, manager: str, vendor: str = "") -> dict[str, Any]:
    return {"name": name, "version": version, "manager": manager, "vendor": vendor}


def _unsigned(text: str) -> str:
    return text if text.isdigit() and len(text) <= 20 else ""


def _start_time(seconds: int) -> int | None:
    """Early versions of osquery count from boot, which is no date."""
    return seconds * SECOND if seconds >= 10**9 else None


def _compact_date(text: str) -> int | None:
    try:
        return (
            from_datetime(datetime.strptime(text, "%Y%m%d").replace(tzinfo=UTC)) if len(text) == 8 else None
        )
    except ValueError:
        return None
