PYTHON ?= python$(shell cat .python-version)
# `make demo` installs the CUDA build of torch only where the NVIDIA driver finds a GPU.
DEVICE ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda || echo cpu)
DEMO_EXTRAS ?= curate,train
BIN := .venv/bin
UV := .uv/bin/uv
DEMO_ENVIRONMENT := $(if $(filter cpu,$(DEVICE)),.venv-cpu,.venv)

.PHONY: setup demo test lint

setup: .venv/installed

# In this directory pyenv refuses `python3` if it lacks the version in .python-version.
$(UV):
	cd / && python3 -m venv --clear "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet uv

# uv downloads that Python if it is missing.
.venv/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --quiet --clear --no-project --python $(PYTHON) .venv

# Bytecode is compiled on first import, unless PYTHONDONTWRITEBYTECODE prevents caching it.
.venv/installed: .venv/pyvenv.cfg pyproject.toml | $(UV)
	$(UV) pip install --quiet --python .venv $(if $(PYTHONDONTWRITEBYTECODE),--compile-bytecode) --editable ".[dev]"
	touch $@

.venv/installed-$(DEMO_EXTRAS): .venv/pyvenv.cfg pyproject.toml | $(UV)
	$(UV) pip install --quiet --python .venv --editable ".[$(DEMO_EXTRAS)]"
	touch $@

.venv-cpu/excluded.txt: .python-version scripts/install_cpu_torch.py | $(UV)
	rm -rf .venv-cpu
	$(UV) run --quiet scripts/install_cpu_torch.py "$(CURDIR)/.venv-cpu" $(shell cat .python-version)
	printf 'torch\ntorchvision\n' > $@

.venv-cpu/installed-$(DEMO_EXTRAS): .venv-cpu/excluded.txt pyproject.toml | $(UV)
	$(UV) pip install --quiet --python .venv-cpu/bin/python --excludes $< --editable ".[$(DEMO_EXTRAS)]"
	touch $@

demo: $(DEMO_ENVIRONMENT)/installed-$(DEMO_EXTRAS)
	PYTHONDONTWRITEBYTECODE= $(DEMO_ENVIRONMENT)/bin/tiktok3k demo

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# TORCHINDUCTOR_VEC_ISA_OK skips the trial compilations with which torch probes the CPU.
test: lint
	OMP_NUM_THREADS=1 TORCHINDUCTOR_VEC_ISA_OK=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
