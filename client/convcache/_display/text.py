"""Users' text, on its way to a terminal or a page."""


def printable(text: str, keep: str = "") -> str:
    """Spells out control characters, which would be obeyed."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)
