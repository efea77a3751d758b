"""The ways in which a rank comes by its batches."""
