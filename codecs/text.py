"""Text that can always be stored."""


def clean_text(text: str) -> str:
    """An exact `str` in which each lone surrogate has become U+FFFD."""
    if type(text) is str and text.isascii():
        return text
    return str.encode(text, "utf-16", "surrogatepass").decode("utf-16", "replace")
