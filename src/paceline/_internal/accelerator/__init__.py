"""The `Accelerator`. Each module here holds one group of its methods, and delegates the work to a lower layer."""
