"""`paceline plan`: which layouts fit, from a model's configuration alone."""
