"""How any actor runs. Nothing here knows an agent or a workflow."""
