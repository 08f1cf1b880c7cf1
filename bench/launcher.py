"""Run a command with its output discarded, and print its wall seconds, CPU seconds and peak MiB.

A process inherits its parent's peak, so the parent has to be as small as this.
"""

import os
import sys
import time

started = time.monotonic()
discard = (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=[discard]), 0)
print(time.monotonic() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss >> 10)
sys.exit(os.waitstatus_to_exitcode(status))
