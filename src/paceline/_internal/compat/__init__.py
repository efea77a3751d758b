"""The drop-in: Paceline under the name `accelerate`."""
