"""Tells a body that would stall every visitor while it was parsed."""

from dssd.text.messages import MAX_MESSAGES

MAX_VALUES = 20 * MAX_MESSAGES  # in a body's JSON
TOO_MANY = (
    f"The request has more than {MAX_VALUES:,} values. A prompt may have {MAX_MESSAGES:,} messages."
)


def has_too_many_values(body: bytes) -> bool:
    """By the commas and brackets outside its strings, which takes a hundredth of parsing it."""
    parts = body.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 4 * MAX_VALUES)
    structure = b"".join(parts[::2])
    return sum(map(structure.count, (b",", b"[", b"{"))) > MAX_VALUES
