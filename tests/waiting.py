import time


def until(condition):
    """What `condition` returns, once that is true."""
    give_up = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < give_up, "the condition never held"
        time.sleep(0.005)
    return found
