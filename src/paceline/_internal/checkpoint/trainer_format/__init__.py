"""The checkpoint folders of transformers' Trainer, and the FSDP files in them."""
