"""Every use of a private transformers interface, one module to a topic.

`tests/unit/core/transformers_private` resolves each one against the installed transformers.
"""
