import importlib.util

# `make test-xla` builds the environment that these need.
collect_ignore_glob = [] if importlib.util.find_spec("torch_xla") else ["test_*.py"]
