"""`paceline doctor`: what in a project would fail or differ on the drop-in. The project is read, and never run."""
