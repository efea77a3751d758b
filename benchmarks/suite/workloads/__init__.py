"""What the sides do. Each function runs in a side's own processes, and takes its turns from a `Turns`."""
