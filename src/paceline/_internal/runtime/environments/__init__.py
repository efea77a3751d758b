"""Reading the rank and world size from whatever started the job."""
