"""The same work on Paceline, Accelerate, Lightning Fabric and hand-tuned PyTorch. `make bench` runs it."""
