"""The search for a batch size, in which all ranks try again together when one runs out of memory."""
