"""Makes users' text safe to show in a terminal or a page."""


def printable(text: str, keep: str = "") -> str:
    """Returns `text` with its control characters escaped, except those in `keep`."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)
