"""ZeRO-1: sharding an optimizer's state and work between ranks that each hold the whole model."""
