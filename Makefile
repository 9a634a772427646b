PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
EXTRAS := train,qlora,data,math,mcp,ray,tensorboard,wandb,dev
DEMO_OUT ?= runs/demo

export HF_HUB_DISABLE_TELEMETRY := 1
# Tests start many processes, and each would compile the whole source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test bench compat constraints gpu gpu-wheels

install: $(INSTALLED)

# Torch goes first and alone, so that no other package chooses its version or build.
$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt torch==2.13.0
	$(BIN)/pip install --quiet -c constraints.txt -e '.[$(EXTRAS)]'
	touch $@

demo: install
	$(BIN)/python examples/support_desk_logs.py $(DEMO_OUT)/logs.jsonl
	$(BIN)/pentagym distill $(DEMO_OUT)/logs.jsonl --env support-desk --out $(DEMO_OUT) \
	  --model HuggingFaceTB/SmolLM2-135M-Instruct --sft-steps 48 --batch-size 8 \
	  --steps 4 --tasks-per-step 8 --samples 6 --max-tokens 40 --eval-limit 50 $(DEMO_FLAGS)

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile

# Every part runs even if an earlier one misses its target. `make bench PARTS=training` runs one.
PARTS ?= training training.decode_step sft scaling rollouts ray_scaling sandbox_start gateway importing replay \
  nemo_gym_serving viewer overlap vision training.layer_kinds distillation banking77
bench: install
	@status=0; for part in $(PARTS); do $(BIN)/python -m bench.$$part || status=1; done; exit $$status

# Writes the levels in compat.toml, and the tables. `make compat PEER=trl` runs one peer's tests.
compat: install
	$(BIN)/pytest -q -rfEs compat --continue-on-collection-errors --record-levels --peer="$$PEER"

# For a GPU machine with no network and no .venv: see docs/gpu.md.
gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m bench.gpu $(GPU_FLAGS)

GPU_PYTHON ?= 3.12
gpu-wheels:
	rm -rf .cache/wheels/$(GPU_PYTHON)
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --python-version $(GPU_PYTHON) \
	  $(foreach glibc,2_28 2_24 2_17,--platform manylinux_$(glibc)_x86_64) \
	  -c constraints.txt -r bench/gpu/wheels.txt -d .cache/wheels/$(GPU_PYTHON)

constraints:
	$(BIN)/pip freeze --exclude-editable | sed 's/+[a-z0-9]*$$//' > constraints.txt
