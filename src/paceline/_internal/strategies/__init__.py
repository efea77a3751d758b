"""Ways to spread a model over processes. `registry` chooses one, and nothing else asks which."""
