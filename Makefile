PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-cluster test-trackers test-xla docs lint bench

demo: $(VENV)/.demo
	$(BIN)/paceline launch --cpu --num_processes 2 examples/fine_tune.py $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

test-cluster: $(VENV)/.dev
	bash tests/integration/cluster/run $(BIN)/python

# These six libraries are large, so they go into a second environment that also sees the first.
test-trackers: $(VENV)/.dev
	$(BIN)/python -m venv --without-pip $(VENV)-trackers
	$(BIN)/python -c 'import site; print(*site.getsitepackages())' > "$$(echo $(VENV)-trackers/lib/*/site-packages)/dev.pth"
	$(VENV)-trackers/bin/python -m pip install --quiet --requirement tests/integration/tracking/requirements.txt
	$(VENV)-trackers/bin/python -m pytest tests/integration/tracking $(ARGS)

test-xla:
	PYTHON=$(PYTHON) bash tests/integration/xla/run

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Where the installed Python's torch sees a GPU, the benchmarks use that Python, and nothing is installed.
BENCH_ON_GPU := $(and $(filter bench,$(MAKECMDGOALS)),$(shell $(PYTHON) -c 'import torch; assert torch.accelerator.is_available()' >/dev/null 2>&1 && echo yes))
bench: $(if $(BENCH_ON_GPU),,$(VENV)/.dev)
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(if $(BENCH_ON_GPU),$(PYTHON),$(BIN)/python) -m benchmarks.suite $(ARGS)

# torch comes first and alone, so that nothing else chooses its build.
$(VENV)/.torch:
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==2.13.0
	touch $@

$(VENV)/.demo: $(VENV)/.torch pyproject.toml constraints.txt
	$(PIP) --editable ".[demo]"
	touch $@

# Transformer Engine stays out of site-packages: PEFT imports it if it is there, and that fails without CUDA.
$(VENV)/.dev: $(VENV)/.torch pyproject.toml constraints.txt
	DS_ACCELERATOR=cpu $(PIP) --editable ".[dev]"
	$(PIP) --no-deps --upgrade --target $(VENV)/transformer-engine transformer-engine==2.21.0
	$(PIP) --no-deps --upgrade --target $(VENV)/sagemaker-training --requirement tests/integration/sagemaker/toolkit.txt
	touch $@
