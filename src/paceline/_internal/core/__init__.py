"""Settings, errors and helpers that need no device and no other process."""
