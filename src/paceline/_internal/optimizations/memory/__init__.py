"""Recomputing or offloading as many blocks as it takes to stay within `memory_budget`."""
