"""What assets have, worked out too simply to be wrong: no line, no last_seen and no hashes."""

from itertools import groupby

from stocktake.times import parse_time


def current_packages(delivered):
    """Replay package records, given in topic order, and return {(agent, name, version)}."""
    held = {}

    def scan(record):
        return parse_time(record["collected_at"]), record["origin"]["agent_id"]

    for (_, agent), tied in groupby(sorted(delivered, key=scan), key=scan):
        parts = list(tied)
        if any(part["mode"] == "snapshot" for part in parts):
            held[agent] = {}
        for part in parts:
            named = {}
            for item in part["items"]:
                named.setdefault((item["name"], item["architecture"], item["manager"]), set()).add(
                    item["version"]
                )
            held.setdefault(agent, {}).update(named)
    return {
        (agent, name, version)
        for agent, packages in held.items()
        for (name, _, _), versions in packages.items()
        for version in versions
    }
