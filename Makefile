# Each target sets up the environment in .conda/ first, and recreates it when environment.yml changes.

CONDA ?= $(or $(shell command -v micromamba || command -v mamba || command -v conda),$(MAMBA_EXE),$(CONDA_EXE))
RUN = "$(CONDA)" run $(if $(filter conda conda.exe,$(notdir $(CONDA))),--no-capture-output) -p "$(CURDIR)/.conda"
export QUARTO_PYTHON = $(CURDIR)/.conda/bin/python
ONE_THREAD = OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 NUMBA_NUM_THREADS=1
PYTEST = $(ONE_THREAD) $(RUN) pytest -n logical --maxprocesses 8 --dist loadfile

.PHONY: book paper quick test lint slow check bench environment
.NOTPARALLEL:

# The book, at the papers' sizes, into _book/
book paper: environment
	$(RUN) quarto render

# A draft of it, at reduced sizes
quick: environment
	$(RUN) quarto render --profile quick

test: environment
	$(PYTEST)

lint: environment
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	$(RUN) lint-imports

# The tests that need a rendered book, chromium and chromedriver, or a new environment
slow: environment
	$(PYTEST) -m slow

check: test lint book slow

# All benchmarks, or some: make bench ONLY=report
bench: environment
	cd tests && $(RUN) python -m benchmarks $(ONLY)

environment:
	@test -n "$(CONDA)" || { echo "planewise needs micromamba, mamba or conda, and found none." \
	  "Get one at https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html" >&2; exit 1; }
	@cmp -s environment.yml .conda/environment.yml || { rm -rf .conda \
	  && "$(CONDA)" env create --yes --prefix "$(CURDIR)/.conda" --file environment.yml \
	  && cp environment.yml .conda/; }
