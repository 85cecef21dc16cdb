"""The OpenAI SDK client that every peer is given."""

from openai import AsyncOpenAI, DefaultAioHttpClient

from bench.script import API_KEY
from bench.subjects import Setting


def openai_client(setting: Setting) -> AsyncOpenAI:
    # The SDK recommends its aiohttp transport for speed, but importing that would slow a cold start.
    transport = None if setting.workload == "cold" else DefaultAioHttpClient()
    return AsyncOpenAI(base_url=setting.model_url, api_key=API_KEY, http_client=transport)
