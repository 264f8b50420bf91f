"""What DSSD's own programs do first. The library does not impose it on its caller."""

import gc


def collect_garbage_rarely() -> None:
    """Imports make millions of lasting objects, and searching them costs a second of start-up."""
    gc.set_threshold(200_000)
