"""The agent: input, manifest, model, tools, model, output."""
