"""`repertory demo`: a support agent is killed in the middle of a refund, and pays it once."""

from repertory.demo.story import main

__all__ = ["main"]
