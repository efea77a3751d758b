"""Running the first batch with and without an optimisation, and comparing the two."""
