"""Closing, releasing and purging an address: the commands, and the facts that they leave."""

from repertory.codecs.record import Record


class Close(Record, tag="close"):
    pass


class Release(Record, tag="release"):
    """Let work that a backup holds go on."""


class Purge(Record, tag="purge"):
    idle_for: float | None = None  # if given, only when it has had nothing to do for so many seconds


class Closed(Record, tag="closed"):
    pass


class Released(Record, tag="released"):
    pass


class Purging(Record, tag="purging"):
    """The last fact of a journal. From here the actor only waits to be erased."""
