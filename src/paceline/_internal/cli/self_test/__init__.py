"""The checks of `paceline test`. `report` runs in the launcher, and `worker` in each rank."""
