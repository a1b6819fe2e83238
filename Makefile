# Needs only make and Python 3.11 or newer. docs/development.md describes each target.

# The first that is new enough: on macOS, python3 may not be.
PYTHON ?= $(shell for python in python3 python3.11 python3.12 python3.13 python3.14; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$python && break; done)
VENV = .venv
ORACLE_VENV = .venv-oracle
GPU_VENV = .venv-gpu
SEED =
WORKDIR = runs/nano$(if $(SEED),-seed$(SEED))
ARGS =
PYTEST = -m pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder
GPU_TESTS = $(addprefix tests/,model optim sampling training checkpoint serving test_gpu_programs.py)
GPU_WORKERS = 8
GPU_BENCHMARKS = long_rows kernels utilization 'grpo_step --arms adamw muown' 'decoding --arms mimo_jax'
COMPILE = uv pip compile pyproject.toml --extra=math --extra=serve --extra=visual --extra=following --extra=judge \
	--extra=media --universal --python-version=3.11 \
	--fork-strategy=fewest --no-annotate --custom-compile-command="make pins" --quiet

# Container images often set it. Each of the tests' many processes would then compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo test oracle tpu gpu race wide lint format venv oracle-venv tpu-compiler gpu-venv pins

help:
	@echo "make demo     Train a small MiMo from random weights; SEED=1 or WORKDIR=DIR starts another run"
	@echo "make test     Run the tests that need no network; ARGS goes to pytest, and --slow adds the slow ones"
	@echo "make oracle   Run the tests against PyTorch, transformers and TRL"
	@echo "make tpu      Install libtpu and run the tests against the TPU compiler; CI does not"
	@echo "make gpu      On a machine with an NVIDIA GPU, run the tests, the demo and the benchmarks on it"
	@echo "make race     Time mimo-jax beside TRL, Tunix, transformers and llama.cpp; ARGS=--help for the flags"
	@echo "make wide     Time every feature beside a peer or a limit, and rank the gaps"
	@echo "make lint     Check style, types and imports; make format mends the style"

demo: venv
	$(VENV)/bin/mimo-jax train --config=nano --workdir="$(WORKDIR)" $(if $(SEED),--config.seed=$(SEED)) $(ARGS)

test: venv
	$(VENV)/bin/python $(PYTEST) --offline $(ARGS)

oracle: oracle-venv
	$(ORACLE_VENV)/bin/python $(PYTEST) -m "oracle and not tpu" $(ARGS)

tpu: tpu-compiler
	$(ORACLE_VENV)/bin/python $(PYTEST) -m tpu $(ARGS)

# Each part runs even if one before it fails, since a GPU is often borrowed.
gpu: export JAX_PLATFORMS = cuda,cpu
gpu: gpu-venv
	@failed=; try() { echo "== $$*"; $(GPU_VENV)/bin/python -m "$$@" || failed="$$failed $$1"; }; \
	try pytest --offline --slow --numprocesses=$(GPU_WORKERS) $(GPU_TESTS) $(ARGS); \
	try mimo_jax train --config=nano --workdir="$(WORKDIR)-gpu"; \
	for part in $(GPU_BENCHMARKS); do try experiments.$$part --out=build/gpu/$${part%% *}.json; done; \
	test -z "$$failed" || { echo "These failed:$$failed" >&2; exit 1; }

race: oracle-venv
	$(ORACLE_VENV)/bin/python -m experiments.race $(ARGS)

wide: oracle-venv
	$(ORACLE_VENV)/bin/python -m experiments.wide $(ARGS)

lint: venv
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/clang-format --dry-run --Werror mimo_jax/native/src/*
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-logo

format: venv
	$(VENV)/bin/ruff format
	$(VENV)/bin/ruff check --fix
	$(VENV)/bin/clang-format -i mimo_jax/native/src/*

venv: $(VENV)/installed
oracle-venv: $(ORACLE_VENV)/installed

tpu-compiler: oracle-venv
	$(ORACLE_VENV)/bin/python -m pip install --quiet --no-deps -r requirements/tpu.txt

# The constraint keeps JAX at its pinned version, for which pip then finds the CUDA plugin and libraries.
gpu-venv:
	@nvidia-smi --list-gpus 2>/dev/null | grep -q ^GPU || { echo "make gpu needs an NVIDIA GPU, and nvidia-smi" \
		"lists none. To compile for one without it, see docs/plan.md" >&2; exit 1; }
	$(MAKE) $(GPU_VENV)/installed
	$(GPU_VENV)/bin/python -m pip install --quiet --constraint requirements/dev.txt "jax[cuda]"

$(VENV)/installed $(GPU_VENV)/installed: requirements/dev.txt
$(ORACLE_VENV)/installed: requirements/oracle.txt requirements/torch.txt requirements/readers.txt
$(VENV)/installed $(ORACLE_VENV)/installed $(GPU_VENV)/installed: pyproject.toml
	@test -n "$(PYTHON)" || { echo "mimo-jax needs Python 3.11 or newer: install it, or pass PYTHON=PATH" >&2; exit 1; }
	test -x $(@D)/bin/pip || "$(PYTHON)" -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-deps $(addprefix -r ,$(filter %.txt,$^))
	$(@D)/bin/python -m pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

# Needs uv. The larger set comes first, so that both environments have the same versions.
pins:
	$(COMPILE) --extra=ray --extra=wandb --group=oracle --excludes=requirements/torch.txt --output-file=requirements/oracle.txt $(ARGS)
	$(COMPILE) --group=dev --constraints=requirements/oracle.txt --output-file=requirements/dev.txt $(ARGS)
