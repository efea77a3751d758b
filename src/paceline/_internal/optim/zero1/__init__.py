"""Dividing an optimizer's state and work between processes that each hold the whole model."""
