"""Inferring, validating and applying a device map."""
