"""Weights split over ranks as DTensors: FSDP, and tensor and context parallelism."""
