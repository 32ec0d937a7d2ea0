# Every target makes the environment that it needs. Stages take RECIPE=, and overrides as ARGS=.
RECIPE ?= demo
MODEL ?= $(RECIPE)
PYTHON ?= python3
VENV ?= .venv

BIN := $(VENV)/bin
RUNTIME := $(VENV)/.runtime
DEV := $(VENV)/.dev
PEERS := .peers/.installed
# Isolated builds: one of DeepSpeed that can see torch and a GPU asks for nvcc.
INSTALL := $(BIN)/python -m pip install --quiet --use-pep517 --constraint constraints.txt
export RECIPE MODEL PROMPT TEXT

.PHONY: demo run plan submit clean-text tokenizer shard train export eval generate predict inspect install test test-slow lint bench bench-parts runtimes report gpu-check gpu-race gpu-ready gpu-wheels race docs

demo: $(RUNTIME)
	$(BIN)/fromzero run demo $(ARGS)

run: export

tokenizer shard train export: $(RUNTIME)
	$(BIN)/fromzero run "$$RECIPE" $(ARGS) --until $@

# Not `clean`, which people type to delete build products.
clean-text: $(RUNTIME)
	$(BIN)/fromzero run "$$RECIPE" $(ARGS) --until clean

plan submit: $(RUNTIME)
	$(BIN)/fromzero $@ "$$RECIPE" $(ARGS)

inspect report: $(RUNTIME)
	$(BIN)/fromzero $@ "$$MODEL" $(ARGS)

eval: $(RUNTIME)
	$(BIN)/fromzero eval "$$MODEL" $${TEXT:+--text "$$TEXT"} $(ARGS)

generate: $(RUNTIME)
	$(BIN)/fromzero generate "$$MODEL" --prompt "$$PROMPT" $(ARGS)

predict: $(RUNTIME)
	$(BIN)/fromzero predict "$$MODEL" "$$TEXT" $(ARGS)

install: $(RUNTIME)

test: $(DEV)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup -m "not slow and not gpu"

test-slow: $(DEV) $(PEERS)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup -m "slow or gpu"

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The table of keys is the end of its page.
docs: $(RUNTIME)
	page=$$(sed '/^| key | meaning |$$/,$$d' docs/recipes.md) && keys=$$($(BIN)/fromzero schema --markdown) && \
	  printf '%s\n\n%s\n' "$$page" "$$keys" > docs/recipes.md

bench: $(DEV) $(PEERS)
	@$(BIN)/python -m benchmarks.commands $(ARGS)

bench-parts: $(DEV) $(PEERS)
	$(BIN)/python -m benchmarks.data_speed
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.train_speed
	$(BIN)/python -m benchmarks.engine_cost
	$(BIN)/python -m benchmarks.lora_speed
	$(BIN)/python -m benchmarks.checkpoint_speed
	$(BIN)/python -m benchmarks.inference_speed

race: $(DEV)
	$(BIN)/python -m benchmarks.race $(ARGS)

$(RUNTIME): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	@echo "Installing into $(VENV). This takes a few minutes, once."
	$(INSTALL) --editable .
	touch $@

$(DEV): $(RUNTIME)
	$(INSTALL) --editable ".[dev]"
	touch $@

$(PEERS): benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .peers
	.peers/bin/python -m pip install --quiet --requirement $<
	.peers/bin/python -m pip install --quiet --upgrade --no-deps --target .peers/transformers4 \
	  transformers==4.57.6 tokenizers==0.22.2 huggingface_hub==0.36.2
	touch $@

# llama.cpp and Ollama, for the tests of GGUF files. Without them those tests skip.
# They have a prefix each, since Ollama would load llama.cpp's libraries, and crash.
runtimes: .runtimes/llama.cpp .runtimes/ollama

.runtimes/llama.cpp: VERSION = 9222
.runtimes/ollama: VERSION = 0.24.0
.runtimes/%:
	micromamba create --quiet --yes --prefix "$(CURDIR)/$@" --channel conda-forge '$*=$(VERSION)=cpu*'

# The GPU targets install nothing from a network. They use the tests' environment if there is one, and
# otherwise the interpreter at hand, with whatever `make gpu-wheels` left in .wheels.
GPU_PYTHON := $(if $(wildcard $(DEV)),$(BIN)/python,$(PYTHON))
GPU_PATH := $(CURDIR)$(if $(wildcard $(DEV)),,:$(CURDIR)/.wheels/site)
GPU_PYTHON_VERSION ?= 3.12

gpu-ready: $(if $(wildcard $(DEV)),,$(if $(wildcard .wheels/*.whl),.wheels/site))
	@$(GPU_PYTHON) -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "This Python sees no GPU.")'

gpu-race: gpu-ready
	PYTHONPATH="$(GPU_PATH)" $(GPU_PYTHON) -m benchmarks.race $(ARGS)

gpu-check: gpu-ready
	export PYTHONPATH="$(GPU_PATH)"; $(GPU_PYTHON) -m pytest -m gpu tests/test_gpu.py; tests=$$?; \
	$(GPU_PYTHON) -m benchmarks.gpu_speed && exit $$tests

.wheels/site:
	$(PYTHON) -m pip install --quiet --no-index --no-deps --target $@ .wheels/*.whl

# What a machine that has only torch and transformers lacks.
gpu-wheels: $(RUNTIME)
	rm -rf .wheels
	$(BIN)/python -m pip wheel --quiet --use-pep517 --no-deps --constraint constraints.txt --wheel-dir .wheels deepspeed
	$(BIN)/python -m pip download --quiet --only-binary :all: --python-version $(GPU_PYTHON_VERSION) \
	  --constraint constraints.txt --dest .wheels \
	  click einops filelock safetensors backports.zstd fastokens hjson hypothesis msgpack orjson psutil py-cpuinfo pydantic pytest rustbpe sacrebleu xxhash zarr
	rm .wheels/numpy-*
