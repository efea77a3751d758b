"""What this node has: devices and packages."""

from paceline._internal.runtime.availability import *
from paceline._internal.runtime.availability import __all__ as __all__
