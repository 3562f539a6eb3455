"""Users' text on its way to a terminal."""

import sys


def printable(text: str) -> str:
    """Escapes what the terminal could not show, or would obey."""
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
