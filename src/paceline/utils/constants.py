"""Names of files, and lists that transformers indexes by position."""

from paceline._internal.core.constants import *
