"""Loading and running models that are larger than the device, or than RAM."""
