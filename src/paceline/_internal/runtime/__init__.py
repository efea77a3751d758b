"""What belongs to the process: its device, its group, its random generators."""
