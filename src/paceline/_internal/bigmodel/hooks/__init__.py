"""Hooks around a module's forward pass."""
