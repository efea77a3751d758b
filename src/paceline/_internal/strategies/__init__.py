"""Ways to spread a model over ranks. `registry` chooses one, and nothing else asks which."""
