"""What is said in every conversation. The model server and the workloads each check the other against it."""

INSTRUCTIONS = "Be brief."
API_KEY = "unused"


def question(conversation: str, turn: int) -> str:
    return f"Question {conversation}/{turn} ".ljust(200, "x")


def value(key: str) -> str:
    return f"Value of {key}"


def answer(conversation: str, turn: int) -> str:
    return f"Answer to {conversation}/{turn}"


def tokens(count: int) -> list[str]:
    return [f" w{index}" for index in range(count)]


async def lookup(key: str) -> str:
    """Look up the value of a key."""
    return value(key)
