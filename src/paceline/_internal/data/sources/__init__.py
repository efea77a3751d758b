"""The ways in which a process comes by its batches."""
