"""Every use of a private torch interface, one module to a topic.

Each function here is a thin, typed access that `tests/unit/core/torch_private` calls on the real thing, so a torch
upgrade that moves an interface fails a quick test that names it.
"""
