"""What lets all ranks retry together when one runs out of memory."""
