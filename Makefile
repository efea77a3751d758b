PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
OLDEST := $(VENV)-transformers-4.46
LAST_4 := $(VENV)-transformers-4.57
TRAINER_CRASHES := tests/integration/transformers/test_crashes.py
WITH_OTHER_LIBRARIES := $(addprefix tests/integration/transformers/test_,trainer.py sharded_trainers.py zero3_loading.py monitoring.py) \
	tests/integration/bigmodel/test_libraries.py tests/integration/compat/test_diffusers_training.py \
	tests/unit/core/transformers_private

.PHONY: demo test test-quick test-slow test-programs test-older test-older-quick test-trainer test-torch-versions test-gpu test-cluster test-trackers test-xla docs lint bench

SEES_A_GPU := -c 'import torch; assert torch.accelerator.is_available()' >/dev/null 2>&1
# If the installed torch sees a GPU, then it suits the machine's driver, and the demo and the benchmarks keep to it.
ON_GPU := $(and $(filter demo bench,$(MAKECMDGOALS)),$(shell $(PYTHON) $(SEES_A_GPU) && echo yes))
DEMO := $(VENV)$(if $(ON_GPU),-gpu)

demo: $(DEMO)/.demo
	@if $(DEMO)/bin/python $(SEES_A_GPU); then set -x; \
		$(DEMO)/bin/python -m paceline launch examples/fine_tune.py $(ARGS); \
	else echo "torch sees no GPU. If there is one, name a Python whose torch does: make demo PYTHON=..."; set -x; \
		PACELINE_SEPARATE_HOST_GROUP=1 $(DEMO)/bin/python -m paceline launch --cpu --num_processes 2 examples/fine_tune.py $(ARGS); \
	fi

test: $(VENV)/.dev
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

test-slow: $(VENV)/.dev
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m slow $(ARGS)

test-older: $(OLDEST)/.installed $(LAST_4)/.installed
	CUDA_VISIBLE_DEVICES= $(LAST_4)/bin/python -m pytest -m '' $(WITH_OTHER_LIBRARIES) $(ARGS)
	CUDA_VISIBLE_DEVICES= $(OLDEST)/bin/python -m pytest -m '' $(WITH_OTHER_LIBRARIES) $(ARGS)

test-older-quick: $(LAST_4)/.installed
	CUDA_VISIBLE_DEVICES= $(LAST_4)/bin/python -m pytest tests/integration/transformers/test_trainer.py \
		tests/integration/transformers/test_sharded_trainers.py tests/integration/bigmodel/test_libraries.py \
		-k 'unused_weight-2 or do_not_divide_into_steps or is_saved_whole'

test-trainer: $(VENV)/.dev $(LAST_4)/.installed
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest -m '' $(TRAINER_CRASHES) $(ARGS)
	CUDA_VISIBLE_DEVICES= $(LAST_4)/bin/python -m pytest -m '' $(TRAINER_CRASHES) $(ARGS)

test-programs: $(VENV)/.dev
	CUDA_VISIBLE_DEVICES= PYTHONPATH=src $(BIN)/python -m tests.programs $(ARGS)

test-gpu:
	$(PYTHON) -m tests.devices $(ARGS)

test-quick: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses 2 tests/unit $(ARGS)

test-torch-versions:
	PYTHON=$(PYTHON) bash tests/torch_versions/run $(ARGS)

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

bench: $(if $(ON_GPU),,$(VENV)/.dev)
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(if $(ON_GPU),$(PYTHON),$(BIN)/python) -m benchmarks.suite $(ARGS)

# torch comes first and alone, so that nothing else chooses its build.
$(VENV)/.torch:
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==2.13.0
	touch $@

$(VENV)/.demo: $(VENV)/.torch pyproject.toml constraints.txt
	$(PIP) --editable ".[demo]"
	touch $@

# This environment sees the installed packages, so pip keeps their torch.
$(VENV)-gpu/.demo: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(PYTHON) -c 'import sys; print(*sys.path[1:], sep="\n")' > "$$(echo $(@D)/lib/*/site-packages)/installed.pth"
	$(@D)/bin/python -m pip install --quiet --editable ".[demo]"
	touch $@

# Transformer Engine stays out of site-packages: PEFT imports it if it is there, and that fails without CUDA.
$(VENV)/.dev: $(VENV)/.torch pyproject.toml constraints.txt
	DS_ACCELERATOR=cpu $(PIP) --editable ".[dev]"
	$(PIP) --no-deps --upgrade --target $(VENV)/transformer-engine transformer-engine==2.21.0
	$(PIP) --no-deps --upgrade --target $(VENV)/sagemaker-training --requirement tests/integration/sagemaker/toolkit.txt
	touch $@

# Older libraries go into an environment that sees the main one, and hides its newer versions of them.
$(VENV)-transformers-%/.installed: tests/older_libraries/transformers-%.txt | $(VENV)/.dev
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' > "$$(echo $(@D)/lib/*/site-packages)/dev.pth"
	$(@D)/bin/python -m pip install --quiet --no-deps --no-compile --ignore-installed --requirement $<
	touch $@
