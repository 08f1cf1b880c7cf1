"""Services that systemd, OpenRC or System V scripts define, with their state where systemd is running."""

import re
from typing import Any

from stocktake.sources.host.reading import Reading, run_program
from stocktake.sources.host.root import Root
from stocktake.sources.host.spelling import SYSTEMD_STATES

# In systemd's order of precedence.
_UNIT_DIRECTORIES = (
    "/etc/systemd/system",
    "/run/systemd/system",
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/lib/systemd/system",
)
_SUFFIX = ".service"
_UNIT_DESCRIPTION = re.compile(r"^Description[ \t]*=[ \t]*(.*)", re.MULTILINE)
_SCRIPT_DESCRIPTION = re.compile(r"^(?:# Short-Description:|description=)[ \t\"]*([^\"\n]*)", re.MULTILINE)
_START_LINK = re.compile(r"S[0-9]+(.+)")

Services = dict[str, dict[str, Any]]


def read_services(root: Root, reading: Reading) -> None:
    services: Services = {}
    for read in (_read_scripts, _read_units, _read_states):
        with reading.attempt():
            read(root, services)
    for name, found in sorted(services.items()):
        reading.add(name=name, **found)


def _read_scripts(root: Root, services: Services) -> None:
    enabled = {
        link[1]
        for level in "S2345"
        for name in root.names(f"/etc/rc{level}.d")
        if (link := _START_LINK.fullmatch(name))
    }
    for level in root.names("/etc/runlevels"):
        enabled.update(root.names(f"/etc/runlevels/{level}"))
    for name in root.names("/etc/init.d"):
        path = f"/etc/init.d/{name}"
        if (status := root.stat(path)) and status.st_mode & 0o111 and root.is_file(path):
            services[name.removesuffix(".sh")] = {
                "display_name": _first(_SCRIPT_DESCRIPTION, root.hint(path)),
                "start_mode": "enabled" if name in enabled else "disabled",
                "path": path,
            }


def _read_units(root: Root, services: Services) -> None:
    local = _UNIT_DIRECTORIES[0]
    wanted = {
        name
        for directory in root.names(local)
        if directory.endswith((".wants", ".requires", ".upholds"))
        for name in root.names(f"{local}/{directory}")
    }
    paths = {name: f"{place}/{name}" for place in _UNIT_DIRECTORIES[::-1] for name in root.names(place)}
    for unit in wanted - paths.keys():
        # An enabled instance, such as getty@tty1, has only its template's file.
        if "@" in unit and (template := paths.get(f"{unit.partition('@')[0]}@{_SUFFIX}")):
            paths[unit] = template
    targets = {unit: root.resolve(path) for unit, path in paths.items() if unit.endswith(_SUFFIX)}
    aliases = {
        unit: name
        for unit, target in targets.items()
        if (name := target.rpartition("/")[2]) != unit and name in targets and "@" not in unit
    }
    wanted.update(name for unit, name in aliases.items() if paths[unit].startswith(local))
    for unit, target in targets.items():
        name = unit.removesuffix(_SUFFIX)
        if unit in aliases or name.endswith("@"):
            services.pop(name, None)
        elif target == "/dev/null":
            services[name] = {"start_mode": "masked", "path": paths[unit]}
        elif root.is_file(target):
            text = root.hint(target)
            unwanted = "disabled" if "[Install]" in text else "static"
            services[name] = {
                "display_name": _first(_UNIT_DESCRIPTION, text),
                "start_mode": "enabled" if unit in wanted else unwanted,
                "path": target,
            }


def _read_states(root: Root, services: Services) -> None:
    if not (root.is_live and root.has("/run/systemd/system")):
        return
    listing = run_program(
        "systemctl", "list-units", "--type=service", "--all", "--full", "--plain", "--no-legend", "--no-pager"
    )
    for found in services.values():
        found["state"] = "stopped"  # systemd lists only the units that it has loaded.
    for line in listing.splitlines():
        if len(words := line.split(None, 4)) == 5 and (words[1] != "not-found" or words[2] != "inactive"):
            unit, _, state, _, description = words
            found = services.setdefault(unit.removesuffix(_SUFFIX), {})
            found.update(state=SYSTEMD_STATES.get(state), display_name=description.strip())


def _first(pattern: re.Pattern[str], text: str) -> str:
    return match[1].strip() if (match := pattern.search(text)) else ""
