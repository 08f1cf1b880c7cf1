"""Settings of the process itself."""

import gc
import os
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def collect_less_often() -> None:
    """At Python's own pace, collecting garbage took half the time of a long listing."""
    gc.set_threshold(50_000, 20, 20)


def tune_for_streaming() -> None:
    """For commands that move large buffers between threads. Call it before Arrow is imported."""
    import ctypes
    import platform

    # Fetching, decoding and writing take turns, and the writer waits on replies.
    sys.setswitchinterval(0.001)
    if platform.libc_ver()[0] == "glibc":
        # Keep freed buffers in one pool for the next batch. Handing them back to the kernel, and faulting
        # them in again, took a third of a worker's time.
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
        mallopt = ctypes.CDLL(None).mallopt
        for option, value in (
            (_M_MMAP_THRESHOLD, 32 << 20),
            (_M_TRIM_THRESHOLD, 256 << 20),
            (_M_ARENA_MAX, 1),
        ):
            mallopt(option, value)
