"""Run every benchmark, or those named, each on a stack of its own."""

import os
import subprocess
import sys

from bench.race import fresh_stack

STANDALONE = ("ingest", "commands", "sbom", "osquery", "rebuild", "memory")
ON_A_STACK = ("bundles", "gateway", "queries")

failed = []
for name in sys.argv[1:] or (*STANDALONE, *ON_A_STACK):
    if name not in STANDALONE + ON_A_STACK:
        sys.exit(f"choose from: {', '.join(STANDALONE + ON_A_STACK)}")
    print(f"\n=== {name} ===", flush=True)
    command = [sys.executable, "-m", f"bench.{name}"]
    unnamed = {key: value for key, value in os.environ.items() if not key.startswith("STOCKTAKE_")}
    if name in STANDALONE:
        done = subprocess.run(command, env=unnamed)
    else:
        with fresh_stack() as stack:
            done = subprocess.run(command, env=unnamed | {"STOCKTAKE_HOME": str(stack.home)})
    if done.returncode:
        failed.append(name)
if failed:
    sys.exit(f"failed, or missed a target: {', '.join(failed)}")
