# Each target installs what it needs: Python packages into .venv, other programs into .tools.
PYTHON ?= python3
TORCH ?= torch==2.13.0
DEMO_MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
OLDEST ?= .venv/oldest-triton
TOY_WORK := out/gpu-check-toy
OLDEST_TESTS ?= triton- or gpu
VARIANTS ?= not a_sample
# Every release that the package allows, but for the newest, which .venv has.
TRITONS := 3.6.0 3.7.0 3.7.1 3.8.0

BIN := .venv/bin
PIP := $(BIN)/pip --disable-pip-version-check --quiet
COMPILE := $(BIN)/python -m compileall -q jobs kernels worker
BENCHMARK := PYTHONPATH=tests/support $(BIN)/python tests/benchmarks
PACKAGE := pyproject.toml setup.py kernels/cpu/build.c $(wildcard kernels/cpu/native/*)

.PHONY: test-families test-variants test-hazards test-oldest-triton test-gpu-check gpu-wheels
.PHONY: install demo test test-long lint tools up soak gpu-check bench bench-costs bench-accuracy bench-jobs
.PHONY: bench-embeddings bench-estimate bench-harness bench-host

install: .venv/.installed

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: $(PACKAGE) | $(BIN)/pip
	$(PIP) install '$(TORCH)' --editable .
	$(COMPILE)
	touch $@

.venv/.developing: $(PACKAGE) | $(BIN)/pip
	$(PIP) install '$(TORCH)' --editable '.[dev]'
	$(COMPILE)
	touch .venv/.installed $@

tools:
	infra/install-tools.sh '$(CURDIR)/.tools'

# Exit status 3 means that some lines failed. One in the example is meant to.
demo: install
	$(BIN)/batchmill run examples/requests.jsonl --out out/demo \
		--model $(DEMO_MODEL) --quantize int8 || [ $$? = 3 ]
	@$(BIN)/python examples/show_results.py out/demo

test: .venv/.developing tools
	$(BIN)/pytest --numprocesses 3 --dist loadfile -m 'not slow and not long' $(ARGS)

test-long: .venv/.developing tools
	$(BIN)/pytest --numprocesses 2 -m 'long and not slow' $(ARGS)

lint: .venv/.developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

up: install tools
	$(BIN)/python -P infra/up.py $(ARGS)

soak: .venv/.developing tools
	SOAK_FAULTS=200 $(BIN)/pytest tests/faults/test_soak.py -s

# For a GPU host as it is: this one installs nothing.
gpu-check:
	$(PYTHON) tests/gpu_check/check.py $(CHECK)

gpu-wheels:
	$(PYTHON) tests/gpu_check/wheels.py $(WHEELS)

# Each family through Triton's interpreter, the flagships' tensors, and a trained mixture of experts
# (a 2.7 GB download).
test-families: .venv/.developing
	$(BIN)/pytest -m slow tests/worker/models tests/worker/pooling \
		-k 'each_family or granite_matches or flagship or published_encoder' $(ARGS)

# Compiles every variant of the Triton kernels for each card. It needs no GPU. Of the flagships'
# variants it takes a sample; FLAGSHIPS=all takes them all. VARIANTS picks among its tests.
test-variants: .venv/.developing
	$(BIN)/pytest --numprocesses 2 --maxschedchunk 1 --timeout 3600 -m slow \
		tests/kernels/gpu/test_compile.py tests/kernels/gpu/test_checked_variants.py -k '$(VARIANTS)' $(ARGS)

.venv/triton-%/.installed: | $(BIN)/pip
	$(PIP) install --no-deps --no-compile --upgrade --target $(@D) triton==$*
	touch $@

# Scans each older Triton's machine code for Hopper. HAZARDS=all takes every variant.
test-hazards: .venv/.developing $(TRITONS:%=.venv/triton-%/.installed)
	$(BIN)/pytest --timeout 3600 -m slow tests/kernels/gpu/test_hazards.py $(ARGS)

# The oldest releases supported. That torch brings 4 GB of CUDA, and that Triton's interpreter needs
# an older NumPy.
$(OLDEST)/.installed:
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip --disable-pip-version-check --quiet install --no-compile \
		torch==2.11.0 triton==3.6.0 'numpy<2.4' safetensors pytest
	$(OLDEST)/bin/pip --disable-pip-version-check --quiet install --no-deps tokenizers
	touch $@

test-oldest-triton: $(OLDEST)/.installed
	PYTHONPATH='$(CURDIR)/infra/typing' $(OLDEST)/bin/pytest tests/kernels \
		-k '$(OLDEST_TESTS)' $(ARGS)
	PYTHONPATH='$(CURDIR)/infra/typing' $(OLDEST)/bin/pytest -m slow \
		-k 'a_sample or (checked and 90)' tests/kernels/gpu

# The check's three commands at toy size, with no package but those that `gpu-wheels` gathers.
test-gpu-check: $(OLDEST)/.installed
	rm -rf $(TOY_WORK)
	$(OLDEST)/bin/python tests/gpu_check/wheels.py --work $(TOY_WORK) \
		--python $$($(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
	for command in prove tune measure; do \
		$(OLDEST)/bin/python tests/gpu_check/check.py $$command --device cpu --seconds 3600 \
			--work $(TOY_WORK) || exit; \
	done

bench: .venv/.developing
	$(BENCHMARK)/speed.py $(BENCH)

bench-costs: .venv/.developing tools
	$(BENCHMARK)/costs.py $(BENCH)

bench-accuracy: .venv/.developing
	$(BENCHMARK)/accuracy.py $(BENCH)

bench-estimate: .venv/.developing
	$(BENCHMARK)/estimates.py $(BENCH)

bench-harness: .venv/.developing
	$(BENCHMARK)/harness.py $(BENCH)

bench-embeddings: .venv/.developing
	$(BENCHMARK)/embeddings.py $(BENCH)

bench-host: .venv/.developing
	$(BENCHMARK)/host.py $(BENCH)

bench-jobs: .venv/.developing tools
	$(BENCHMARK)/job_layer.py $(BENCH)
