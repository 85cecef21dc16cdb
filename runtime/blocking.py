"""Finding the coroutine that blocks the event loop, by timing each stretch between its awaits."""

import logging
import types
from collections.abc import Awaitable, Generator
from time import perf_counter
from typing import Any, TypeVar

log = logging.getLogger("repertory")

T = TypeVar("T")

TOO_LONG = 0.25  # seconds


@types.coroutine
def watched(work: Awaitable[T], name: str) -> Generator[Any, Any, T]:
    steps = work.__await__()
    resume: Any = steps.send
    value: Any = None
    while True:
        began = perf_counter()
        try:
            awaited = resume(value)
        except StopIteration as returned:
            result: T = returned.value
            return result
        finally:
            if (took := perf_counter() - began) > TOO_LONG:
                log.warning(
                    "%s blocked the event loop for %.2f s, and every actor waited. "
                    "Make it a plain function, which runs on a thread, or await what is slow.",
                    name,
                    took,
                )
        try:
            resume, value = steps.send, (yield awaited)
        except BaseException as error:
            resume, value = steps.throw, error
