"""The servers' programs, fetched once into a cache that all homes share."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from stocktake.errors import InputError, SetupError
from stocktake.local.processes import PYTHON, Launch

KAFKA_VERSION = "4.3.2"
POSTGRES_VERSION = 18
KAFKA = f"kafka-{KAFKA_VERSION}"
JAVA = "openjdk-21"
POSTGRES = f"postgresql-{POSTGRES_VERSION}"
_MAVEN = "maven-3"
_MEGABYTES = {KAFKA: 45, JAVA: 240, POSTGRES: 45, _MAVEN: 10}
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
            shutil.copytree(self._saved(KAFKA), target, copy_function=shutil.copyfile)
            return
        java = self.java()
        maven = shutil.which("mvn") or self._conda(user_cache(), _MAVEN) / "bin/mvn"
        env = {"JAVA_HOME": "", "PATH": f"{java.parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"}
        argv = [str(maven), "--batch-mode", "--quiet", "--strict-checksums", f"-DoutputDirectory={target}"]
        if java.is_relative_to(user_cache()) and _SYSTEM_JAVA_CAS.exists():
            argv.append(f"-Djavax.net.ssl.trustStore={_SYSTEM_JAVA_CAS}")  # Ours knows no local CA.
        argv.append("org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies")
        with tempfile.TemporaryDirectory() as project:
            Path(project, "pom.xml").write_text(_POM)
            # Java ignores HOME, and a service account's own home may be missing or read-only.
            argv.append(f"-Dmaven.repo.local={Path(project, 'repository')}")
            self._fetch(KAFKA, target, Launch(argv, project, env))

    def _conda(self, cache: Path, name: str) -> Path:
        def install(target: Path) -> None:
            saved = [str(self._saved(name))] if self.saved else []
            self._run_conda("install", name, target, *saved)

        return _once(cache / name, install)

    def save_conda(self, name: str, folder: Path) -> None:
        self._run_conda("save", name, folder)

    def _run_conda(self, action: str, name: str, target: Path, *arguments: str) -> None:
        argv = [*PYTHON, "-m", "stocktake.local.conda", action, name, str(target), *arguments]
        self._fetch(name, target, Launch(argv, os.sep))

    def _fetch(self, name: str, target: Path, launch: Launch) -> None:
        if not self.saved:
            self.say(f"Downloading {name} (about {_MEGABYTES[name]} MB) into {target}")
        try:
            launch.run(f"get {name}")
        except SetupError as error:
            if not self.saved:
                error.add_note("With no network: `stocktake download DIR` elsewhere, then `up --from DIR`.")
            raise

    def _saved(self, name: str) -> Path:
        assert self.saved
        if not (self.saved / name).is_dir():
            raise InputError(f"{self.saved} holds no {name}: make the folder with `stocktake download`")
        self.say(f"Installing {name} from {self.saved}")
        return self.saved / name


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


def _is_open(directory: Path) -> bool:
    return not os.path.lexists(directory) or bool(directory.stat().st_mode & 0o001)


def _java_version(java: str) -> int:
    banner = subprocess.run([java, "-version"], capture_output=True).stderr
    return int(match[1]) if (match := re.search(rb'version "(\d+)', banner)) else 0
