"""The implementation. Nothing under this package is public, and any of it may move or change in a release."""
