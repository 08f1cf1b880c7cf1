"""The questions that the benchmarks ask of a fleet, on the command line and on the web."""

from urllib.parse import quote

from bench.fleet import ADVISORY

AGENT, OTHER_AGENT = "host-00000", "host-00001"
RANGE = "<3.0.11-1~deb12u2"

FIND_PAGE = f"/find?name={ADVISORY}&range={quote(RANGE)}"
HOST_PAGE = f"/assets/{AGENT}"

COMMANDS: list[list[object]] = [
    ["assets"],
    ["show", AGENT],
    ["show", AGENT, "--at", "1h"],
    ["find", ADVISORY, RANGE],
    ["find", ADVISORY, RANGE, "--first-seen"],
    ["find", ADVISORY, "--os", "debian 12", "--summary"],
    ["find", "libssl*", "--format", "csv"],
    ["find", "absent", "--missing"],
    ["find", "job-7", "--kind", "process"],
    ["changes", "--since", "7d"],
    ["diff", AGENT, OTHER_AGENT],
    ["export", AGENT, "--format", "cyclonedx"],
]

PAGES = [
    "/",
    "/assets",
    HOST_PAGE,
    f"{HOST_PAGE}?at=1h",
    FIND_PAGE,
    f"{FIND_PAGE}&format=csv",
    "/find?name=libssl*",
    "/changes",
    "/api/v1/overview",
    "/api/v1/assets",
    f"/api/v1{HOST_PAGE}?limit=10000",
    f"/api/v1{FIND_PAGE}",
    "/api/v1/changes",
]
