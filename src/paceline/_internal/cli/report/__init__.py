"""The page that `paceline report` makes of a run's record."""
