"""Where checkpoints are stored: a local folder, or an object store."""
