"""The servers' programs, fetched once into a cache that all homes share."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from stocktake.errors import InputError, SetupError
from stocktake.local.processes import Launch

if TYPE_CHECKING:
    from rattler import RepoDataRecord

KAFKA_VERSION = "4.3.2"
POSTGRES_VERSION = 18
KAFKA = f"kafka-{KAFKA_VERSION}"
JAVA = "openjdk-21"
POSTGRES = f"postgresql-{POSTGRES_VERSION}"
_MAVEN = "maven-3"
_OLDEST_JAVA = 17
_SYSTEM_CACHE = Path("/var/cache/stocktake")
_SYSTEM_JAVA_CAS = Path("/etc/ssl/certs/java/cacerts")
_POM = f"""<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>stocktake</groupId><artifactId>broker</artifactId><version>1</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId><version>{KAFKA_VERSION}</version>
    </dependency>
    <dependency>
      <groupId>org.apache.logging.log4j</groupId><artifactId>log4j-slf4j-impl</artifactId>
      <version>2.25.5</version>
    </dependency>
  </dependencies>
</project>
"""

Say = Callable[[str], None]


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "stocktake"


@dataclass(frozen=True)
class Downloads:
    say: Say
    saved: Path | None = None  # A folder made by `stocktake download`, used in place of the network.

    def java(self) -> Path:
        if (found := shutil.which("java")) and _java_version(found) >= _OLDEST_JAVA:
            return Path(found).absolute()
        return self._conda(user_cache(), JAVA) / "lib/jvm/bin/java"

    def postgres(self) -> Path:
        cache = user_cache()
        # Root runs Postgres as another user, who cannot enter a directory such as /root.
        if os.geteuid() == 0 and not all(_is_open(directory) for directory in (cache, *cache.parents)):
            cache = _SYSTEM_CACHE
        return self._conda(cache, POSTGRES) / "bin"

    def kafka(self) -> Path:
        return _once(user_cache() / KAFKA, self._fetch_kafka)

    def _fetch_kafka(self, target: Path) -> None:
        if self.saved:
            self.say(f"Installing {KAFKA} from {self.saved}")
            shutil.copytree(self._saved(KAFKA), target)
            return
        java = self.java()
        maven = shutil.which("mvn") or self._conda(user_cache(), _MAVEN) / "bin/mvn"
        env = {"JAVA_HOME": "", "PATH": f"{java.parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"}
        argv = [str(maven), "--batch-mode", "--quiet", "--strict-checksums", f"-DoutputDirectory={target}"]
        if java.is_relative_to(user_cache()) and _SYSTEM_JAVA_CAS.exists():
            argv.append(f"-Djavax.net.ssl.trustStore={_SYSTEM_JAVA_CAS}")  # Ours knows no local CA.
        argv.append("org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies")
        self.say(f"Downloading {KAFKA} with Maven (about 45 MB) into {target}")
        with tempfile.TemporaryDirectory() as project:
            Path(project, "pom.xml").write_text(_POM)
            Launch(argv, project, env).run("download Kafka")

    def _conda(self, cache: Path, name: str) -> Path:
        def install(target: Path) -> None:
            import rattler

            if self.saved:
                self.say(f"Installing {name} from {self.saved}")
                records = _saved_records(self._saved(name))
            else:
                records = self._solve(name, target)
            with _fetching(name), tempfile.TemporaryDirectory(dir=cache) as unpacked:
                asyncio.run(rattler.install(records, target, Path(unpacked), show_progress=False))

        return _once(cache / name, install)

    def save_conda(self, name: str, folder: Path) -> None:
        """Save a program's packages as they are published, since an installed copy cannot be moved."""
        from rattler import Client
        from rattler.package_streaming import download_to_path

        async def fetch(records: "list[RepoDataRecord]") -> None:
            client = Client.default_client()
            await asyncio.gather(*(download_to_path(client, r.url, folder / r.file_name) for r in records))

        records = self._solve(name, folder)
        folder.mkdir(parents=True, exist_ok=True)
        with _fetching(name):
            asyncio.run(fetch(records))
        index = {record.file_name: json.loads(record.to_json()) for record in records}
        (folder / "repodata.json").write_text(json.dumps({"packages.conda": index}))

    def _solve(self, name: str, target: Path) -> "list[RepoDataRecord]":
        import rattler

        package, version = name.rsplit("-", 1)
        with _fetching(name):
            machine = rattler.VirtualPackage.detect()
            records = asyncio.run(
                rattler.solve(["conda-forge"], [f"{package} {version}.*"], virtual_packages=machine)
            )
        if name == _MAVEN:  # It runs on the Java that we already have.
            records = [record for record in records if record.name.normalized == package]
        megabytes = sum(record.size or 0 for record in records) / 1e6
        self.say(f"Downloading {name} from conda-forge ({megabytes:.0f} MB) into {target}")
        return records

    def _saved(self, name: str) -> Path:
        assert self.saved
        if not (self.saved / name).is_dir():
            raise InputError(f"{self.saved} holds no {name}: make the folder with `stocktake download`")
        return self.saved / name


def _saved_records(folder: Path) -> "list[RepoDataRecord]":
    from rattler import Channel, RepoData

    records = RepoData.from_path(folder / "repodata.json").into_repo_data(Channel(folder.as_uri()))
    for record in records:
        record.url = (folder / record.file_name).as_uri()
    return records


def _once(target: Path, install: Callable[[Path], None]) -> Path:
    """Install in place, as conda packages must be, and trust the result only once it is marked whole."""
    marker = target / ".complete"
    if marker.exists():
        return target
    umask = os.umask(0o022)  # Postgres may run as another user.
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{target}.lock"):
            if not marker.exists():
                shutil.rmtree(target, ignore_errors=True)
                install(target)
                os.sync()
                marker.touch()
    finally:
        os.umask(umask)
    return target


@contextmanager
def _fetching(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as cause:  # Rattler's errors share no parent.
        error = SetupError(f"could not get {name}: {' '.join(str(cause).split())}")
        error.add_note("Without a network, use `stocktake download DIR` elsewhere and `up --from DIR` here.")
        raise error from None


def _is_open(directory: Path) -> bool:
    return not os.path.lexists(directory) or bool(directory.stat().st_mode & 0o001)


def _java_version(java: str) -> int:
    banner = subprocess.run([java, "-version"], capture_output=True).stderr
    return int(match[1]) if (match := re.search(rb'version "(\d+)', banner)) else 0
