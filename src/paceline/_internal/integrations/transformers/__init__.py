"""The bridge to transformers' Trainer."""
