"""Where Paceline itself is installed."""

from pathlib import Path

PACKAGE_FOLDER = Path(__file__).parents[2]
