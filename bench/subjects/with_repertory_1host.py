"""A cluster of one host, which shows what routing through Ray costs."""

from contextlib import AbstractAsyncContextManager

from bench.subjects import Ask, Setting, with_repertory_2hosts


def chat_postgres(setting: Setting) -> AbstractAsyncContextManager[Ask]:
    return with_repertory_2hosts.chat_postgres(setting, hosts=1)
