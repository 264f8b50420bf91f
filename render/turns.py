"""Links the turns of a conversation to the runs that wrote them."""

import hashlib
from collections.abc import Iterable


def turn_keys(messages: Iterable[tuple[str, str]]) -> list[str]:
    """For each message, a key for the conversation up to it. The system prompt may change."""
    so_far, keys = hashlib.sha256(), []
    for message in messages:
        if message[0] != "system":
            so_far.update(ascii(tuple(message)).encode())
        keys.append(so_far.hexdigest()[:16])
    return keys
