import os
import subprocess
import sys
import zipfile
from pathlib import Path

from hatchling.build import build_wheel

from tests.support.records import settle

CHECKOUT = Path(__file__).parents[1]


def test_the_wheel_does_the_job_outside_the_checkout(workers, tenant, tmp_path, monkeypatch):
    monkeypatch.chdir(CHECKOUT)
    zipfile.ZipFile(tmp_path / build_wheel(str(tmp_path))).extractall(tmp_path / "site")

    def run(*arguments, **options):
        env = workers.env | {"PYTHONPATH": str(tmp_path / "site")}
        command = [sys.executable, *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=env, check=True, stdout=subprocess.PIPE, **options
        ).stdout

    assert os.fsencode(tmp_path) in run("-c", "import stocktake.resources as found; print(found.SQL)")
    run("-m", "stocktake", "migrate")
    records = run("-m", "stocktake", "collect", "--kind", "kernel", "--agent", "wheel", "--tenant", tenant)
    run("-m", "stocktake", "send", "-", input=records)
    settle(workers)
    assert os.uname().release.encode() in run("-m", "stocktake", "show", "wheel", "--tenant", tenant)


def test_the_lock_file_pins_versions_and_names_no_address():
    lines = (CHECKOUT / "requirements.lock").read_text().splitlines()
    assert all("==" in line and "://" not in line for line in lines)
    assert "faust-streaming==0.15.3" in lines
