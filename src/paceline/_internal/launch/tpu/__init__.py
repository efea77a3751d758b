"""Launching on TPUs."""
