"""One module per command. Each has `register(subparsers)`, and imports torch only when it runs."""
