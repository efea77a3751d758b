"""Measuring a training loop: its throughput, its slow ranks and its FLOPs."""
