"""`download`, then installing and starting from its folder alone."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.stack import Stack


def test_a_folder_that_download_did_not_make_is_refused(tmp_path):
    env = {"XDG_CACHE_HOME": tmp_path / "cache"}

    done = Stack(tmp_path / "home").run("up", "--detach", "--from", tmp_path, env=env, check=False)

    assert done.returncode == 1
    assert "stocktake download" in done.stderr


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_machine_with_no_java_installs_and_starts_from_the_folder():
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        root.chmod(0o755)  # So that root, too, installs Postgres into this empty cache.
        Stack(root / "unused").run("download", root / "saved", timeout=1200)
        carried = (root / "saved").rename(root / "carried over")
        subprocess.run([sys.executable, "-m", "venv", root / "venv"], check=True)
        install = [root / "venv/bin/pip", "install", "--no-index", "--find-links", carried / "wheels"]
        subprocess.run([*install, "stocktake"], check=True)
        (root / "bin").mkdir()
        (root / "bin/sh").symlink_to(shutil.which("sh"))
        env = {"PATH": root / "bin", "XDG_CACHE_HOME": root / "cache", "HOME": root}
        up = [root / "venv/bin/stocktake", "up", "--detach", "--home", root / "home", "--from", carried]

        try:
            done = subprocess.run(up, env=env, capture_output=True, text=True)
        finally:
            Stack(root / "home").run("down")

    assert done.returncode == 0, done.stderr
    assert "Downloading" not in done.stderr
    for program in ("openjdk", "kafka", "postgresql"):
        assert f"Installing {program}" in done.stderr
