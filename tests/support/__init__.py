"""What the tests share."""

import time


def wait_until(predicate, timeout=60, interval=0.1):
    """Return the predicate's first true value, or fail the test."""
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"{predicate} still gave {value!r} after {timeout} s"
        time.sleep(interval)
    return value
