"""DistributedDataParallel, with or without ZeRO-1."""
