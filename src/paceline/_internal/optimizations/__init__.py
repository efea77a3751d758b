"""`optimize=True`: speed and memory optimisations, each checked on the model and the device before it is kept."""
