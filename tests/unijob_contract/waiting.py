import time


def wait_for(condition, seconds=30, what=None):
    """Return the condition's first true value."""
    deadline = time.monotonic() + seconds
    while True:
        began = time.monotonic()
        if value := condition():
            return value
        if began > deadline:
            raise TimeoutError(f"waited {seconds} s for {what() if callable(what) else what or condition}")
        time.sleep(min(0.02 + 5 * (time.monotonic() - began), 0.3))  # a costly look must leave the workers a core
