"""Handoffs: one conversation, owned by one agent at a time."""
