from tests.agent.rig import rig  # noqa: F401
