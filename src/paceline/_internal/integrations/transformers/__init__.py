"""The bridge to transformers' Trainer.

Importing this package has transformers extended, now or when its modules load. The drop-in does so once transformers is
imported, and so does unpickling an `AcceleratorConfig`.
"""

from paceline._internal.integrations.transformers.features import extend_transformers

extend_transformers()
