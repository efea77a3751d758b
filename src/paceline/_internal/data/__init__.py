"""Sharding loaders over ranks. Everything here takes a rank and a size, so one process can play any rank."""
