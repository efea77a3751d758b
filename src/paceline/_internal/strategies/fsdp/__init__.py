"""Weights split over processes as DTensors: FSDP, and tensor and context parallelism."""
