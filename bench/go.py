"""Build the peers that are written in Go."""

import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

PEERS = Path(__file__).parent / "peers"


@cache
def build(name: str, module: str, *protoc_arguments: str) -> Path:
    if not shutil.which("go"):
        raise SystemExit(f"{name} needs `go` on PATH")
    folder = Path(__file__).parents[1] / "build" / name
    shutil.copytree(PEERS / name, folder, dirs_exist_ok=True)
    options = ["--plugin=./protoc-gen-go", "--go_out=.", f"--go_opt=module={module}"]
    for command in (
        ["go", "build", "-o", "protoc-gen-go", "google.golang.org/protobuf/cmd/protoc-gen-go"],
        [sys.executable, "-m", "grpc_tools.protoc", *options, *protoc_arguments],
        ["go", "build", "-o", name, "."],
    ):
        subprocess.run(command, cwd=folder, check=True, env=os.environ | {"GOFLAGS": "-buildvcs=false"})
    return folder / name
