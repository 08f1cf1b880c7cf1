"""One folder with all that installing and a first `up` would download."""

import json
import shutil
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from stocktake.local.downloads import JAVA, KAFKA, POSTGRES, Downloads, Say
from stocktake.local.processes import PYTHON, Launch

COMMANDS = (
    "python3 -m venv venv",
    "venv/bin/pip install --no-index --find-links DIR/wheels stocktake",
    "venv/bin/stocktake up --detach --from DIR",
)
_WRITTEN_BY_INSTALLERS = {"INSTALLER", "REQUESTED", "direct_url.json"}


def save_everything(folder: Path, say: Say) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    say(f"Downloading Stocktake's Python packages into {folder / 'wheels'}")
    save_wheels(folder / "wheels")
    save_servers(folder, say)


def save_servers(folder: Path, say: Say) -> None:
    source = Downloads(say)
    shutil.copytree(source.kafka(), folder / KAFKA, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))
    for name in (JAVA, POSTGRES):
        source.save_conda(name, folder / name)


def save_wheels(folder: Path) -> None:
    """Save this very Stocktake, and its dependencies at the versions installed here."""
    pins = {f"{found.name}=={found.version}\n" for found in metadata.distributions()}
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "pins.txt").write_text("".join(pins))
        pip = [*PYTHON, "-m", "pip", "wheel", "--quiet", "--disable-pip-version-check"]
        argv = [*pip, "--constraint=pins.txt", f"--wheel-dir={folder}", str(_own_source(Path(scratch)))]
        Launch(argv, scratch).run("download the Python packages")


def _own_source(scratch: Path) -> Path:
    """The checkout that we run from, or else a wheel packed from our installed files."""
    own = metadata.distribution("stocktake")
    origin = json.loads(own.read_text("direct_url.json") or "{}")
    if origin.get("dir_info", {}).get("editable"):
        return Path(url2pathname(urlsplit(origin["url"]).path))
    wheel = scratch / f"stocktake-{own.version}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for file in own.files or ():
            if not {"..", "__pycache__"} & set(file.parts) and file.name not in _WRITTEN_BY_INSTALLERS:
                archive.write(file.locate(), file.as_posix())
    return wheel
