"""Workflows: state machines over typed fields, durable at every step."""
