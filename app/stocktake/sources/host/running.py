"""What only a running machine can tell."""

import ipaddress
import platform
import re
import shlex
import socket
from contextlib import suppress

import psutil

from stocktake.sources.host.reading import Reading
from stocktake.sources.host.root import Root
from stocktake.sources.host.spelling import address_with_prefix

_LINK_TYPES = {"1": "ethernet", "32": "infiniband", "512": "ppp", "772": "loopback", "65534": "tunnel"}
_DEVICE_TYPE = re.compile(r"^DEVTYPE=(.*)", re.MULTILINE)
_CPU_NAME = re.compile(r"^(?:model name|Processor|cpu model|cpu)\s*: (.*)", re.MULTILINE)


def read_kernel(root: Root, reading: Reading) -> None:
    found = platform.uname()
    reading.add(name=found.system, release=found.release, version=found.version, architecture=found.machine)


def read_interfaces(root: Root, reading: Reading) -> None:
    addresses, links = psutil.net_if_addrs(), psutil.net_if_stats()
    by_name: dict[str, list[str]] = {name: [] for name in links}
    macs = {}
    for label, entries in addresses.items():
        name = label.partition(":")[0]  # eth0:1 labels an address of eth0.
        held = by_name.setdefault(name, [])
        for entry in entries:
            if entry.family == psutil.AF_LINK:
                macs[name] = entry.address
            elif entry.family in (socket.AF_INET, socket.AF_INET6):
                held.append(address_with_prefix(entry.address, entry.netmask))
    for name, held in sorted(by_name.items()):
        if ":" in name:
            continue
        link = links.get(name)
        device = _DEVICE_TYPE.search(root.hint(f"/sys/class/net/{name}/uevent"))
        reading.add(
            name=name,
            mac=macs.get(name),
            addresses=sorted(held),
            state=link and ("up" if link.isup else "down"),
            mtu=link and link.mtu,
            type=device[1] if device else _LINK_TYPES.get(root.hint(f"/sys/class/net/{name}/type")),
        )


def main_address() -> str:
    """An address that others might know this machine by, found without sending anything."""
    with suppress(OSError):
        links = psutil.net_if_stats()
        found = [
            ipaddress.ip_address(entry.address)
            for name, entries in psutil.net_if_addrs().items()
            for entry in entries
            if entry.family in (socket.AF_INET, socket.AF_INET6) and name in links and links[name].isup
        ]
        usable = [address for address in found if not (address.is_loopback or address.is_link_local)]
        return str(min(usable, key=lambda address: address.version, default=""))
    return ""


def read_hardware(root: Root, reading: Reading) -> None:
    cpu = _CPU_NAME.search(root.hint("/proc/cpuinfo"))
    mhz = 0
    with suppress(OSError, NotImplementedError, AttributeError):  # Not every platform tells.
        if frequency := psutil.cpu_freq():
            mhz = round(frequency.max or frequency.current)
    reading.add(
        cpu_name=cpu[1].strip() if cpu else platform.processor(),
        cpu_cores=psutil.cpu_count(logical=False) or psutil.cpu_count(),
        cpu_mhz=mhz,
        memory_total_bytes=psutil.virtual_memory().total,
        serial=root.hint("/sys/class/dmi/id/product_serial"),
        vendor=root.hint("/sys/class/dmi/id/sys_vendor"),
        model=root.hint("/sys/class/dmi/id/product_name") or root.hint("/proc/device-tree/model").strip("\0"),
    )


def read_processes(root: Root, reading: Reading, *, command_lines: bool = False) -> None:
    pids = psutil.pids()
    if 1 not in pids:
        reading.problems.append("other users' processes are hidden from this one; run as root")
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            found = process.as_dict(["ppid", "name", "username", "create_time"])
            # psutil completes a name and guesses a path from the command line, which a process can
            # rewrite to hold its arguments. Linux tells both without it.
            name = root.hint(f"/proc/{pid}/comm") or found["name"]
            path = _executable(root, process)
            if (file_name := path.rpartition("/")[2]).startswith(name or "") and len(name or "") == 15:
                name = file_name
            arguments = process.as_dict(["cmdline"])["cmdline"] if command_lines else None
            reading.add(
                pid=pid,
                parent_pid=found["ppid"],
                name=name or file_name or str(pid),
                path=path,
                command_line=shlex.join(arguments or ()),
                user=found["username"],
                started_at=round((found["create_time"] or 0) * 1000) * 10**6,
            )


def _executable(root: Root, process: psutil.Process) -> str:
    with suppress(OSError, psutil.AccessDenied, psutil.ZombieProcess):
        if not psutil.LINUX:
            return process.exe()
        return str((root.directory / f"proc/{process.pid}/exe").readlink()).removesuffix(" (deleted)")
    return ""
