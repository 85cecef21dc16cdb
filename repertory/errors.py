"""Every error that Repertory raises."""

from repertory.codecs.errors import *  # noqa: F403
