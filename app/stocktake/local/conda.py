"""Installs or saves a conda-forge program, as a process of its own.

Rattler's threads can crash an interpreter that is shutting down, so they are kept out of the command's.
"""

import asyncio
import json
import os
import sys
import tempfile
from pathlib import Path

import rattler
from rattler.package_streaming import download_to_path

_INDEX = "repodata.json"


async def install(name: str, target: str, saved: str | None = None) -> None:
    records = _saved(Path(saved)) if saved else await _solve(name)
    with tempfile.TemporaryDirectory(dir=Path(target).parent) as unpacked:
        await rattler.install(records, target, Path(unpacked), show_progress=False)


async def save(name: str, target: str) -> None:
    """Save the packages as they are published, since an installed copy cannot be moved."""
    records, folder, client = await _solve(name), Path(target), rattler.Client.default_client()
    folder.mkdir(parents=True, exist_ok=True)
    await asyncio.gather(*(download_to_path(client, r.url, folder / r.file_name) for r in records))
    index = {record.file_name: json.loads(record.to_json()) for record in records}
    (folder / _INDEX).write_text(json.dumps({"packages.conda": index}))


async def _solve(name: str) -> list[rattler.RepoDataRecord]:
    package, version = name.rsplit("-", 1)
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [f"{package} {version}.*"], virtual_packages=machine)
    # Maven runs on the Java that we already have.
    return [record for record in records if package != "maven" or record.name.normalized == package]


def _saved(folder: Path) -> list[rattler.RepoDataRecord]:
    records = rattler.RepoData.from_path(folder / _INDEX).into_repo_data(rattler.Channel(folder.as_uri()))
    for record in records:
        record.url = (folder / record.file_name).as_uri()
    return records


if __name__ == "__main__":
    action, *arguments = sys.argv[1:]
    try:
        asyncio.run(install(*arguments) if action == "install" else save(*arguments))
    except Exception as error:  # Rattler's errors share no parent.
        print(error, flush=True)
        os._exit(1)
    os._exit(0)
