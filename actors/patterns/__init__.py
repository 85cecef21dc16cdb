"""Ways for agents to work together, each a plain composition of agents and a workflow."""
