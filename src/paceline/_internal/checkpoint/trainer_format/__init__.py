"""The FSDP files that transformers' Trainer saves and loads."""
