"""Compiling the repeated blocks of a model, with or without CUDA graphs."""
