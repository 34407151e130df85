PYTHON ?= python3
VENV ?= .venv
# What the tests add to the package's own requirements. Without torch or Ray, their tests are skipped.
TEST_PACKAGES ?= torch==2.13.0 accelerate lightning transformers -e ".[test,ray,lint]"
PEERS := .peers/env
CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda)
IN_PEERS := PYTHONPATH=$(CURDIR)/src:$(CURDIR)/tests LD_LIBRARY_PATH=$(CURDIR)/$(PEERS)/lib PATH="$(CURDIR)/$(PEERS)/bin:$$PATH" \
	HF_HUB_OFFLINE=1 $(PEERS)/bin/python
TENSORFLOW := .peers/tensorflow
IN_TENSORFLOW := PYTHONPATH=$(CURDIR)/src:$(CURDIR)/tests $(TENSORFLOW)/bin/python
RELEASE := 0cc1f624b18a9a5cc3442c5cc3a8ffe2e88ccf5e
PEER_TESTS ?= tests/peers
BENCHMARKS ?= training datasets_speed look_ahead images mixture derived_columns kernel videos_speed clips scale remote recordings bags_speed table_formats hdf5_speed zarr_speed droid openpi_speed rlds_speed
# The demo reads the public G1 dataset where the sample data is at hand, and otherwise makes a small one.
DATA ?= $(wildcard $(or $(FRAMEFEED_DATA),../shared/data)/lerobot/g1_v30)

.PHONY: demo docs test test-sanitized lint test-peers test-tensorflow plain-tables bench soak test-gpu bench-gpu

demo: $(VENV)/.installed
	PYTHONPATH=tests $(VENV)/bin/python examples/demo.py $(if $(DATA),"$(DATA)") $(if $(FPS),--fps "$(FPS)")

docs: $(VENV)/.documenting
	$(VENV)/bin/python -m mkdocs build

test: $(VENV)/.testing
	$(VENV)/bin/python -m pytest -q -n logical --maxprocesses 4 --dist worksteal

# The kernel's tests, on a copy of the package whose kernel is built with ASan and UBSan.
SANITIZE := -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all
SANITIZED := $(abspath $(VENV))/sanitized
test-sanitized: $(VENV)/.testing
	rm -rf $(SANITIZED) && mkdir $(SANITIZED) && cp -r src setup.py pyproject.toml README.md LICENSE $(SANITIZED)
	FRAMEFEED_REQUIRE_KERNEL=1 CFLAGS="-g $(SANITIZE)" LDFLAGS="$(SANITIZE)" \
		$(VENV)/bin/python -m pip install -q --no-deps --target $(SANITIZED)/site $(SANITIZED)
	grep -q __asan_report $(SANITIZED)/site/framefeed/pixels/_kernel.abi3.so
	PYTHONPATH=$(SANITIZED)/site PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so.6)" \
		$(VENV)/bin/python -m pytest -q --capture=sys tests/pixels/test_kernel.py \
		tests/pixels/test_augment.py::test_each_kind_of_picture_gets_its_samples_program_on_each_path

lint: $(VENV)/.testing
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

soak: $(VENV)/.testing
	PYTHONPATH=tests $(VENV)/bin/python benchmarks/soak.py $(MINUTES)

test-peers: $(PEERS)/.installed $(VENV)/.installed
	$(IN_PEERS) -m pytest -q -o addopts= $(PEER_TESTS)

test-tensorflow: $(TENSORFLOW)/.installed $(VENV)/.installed
	$(IN_TENSORFLOW) -m pytest -q -o addopts= tests/with_tensorflow

# Tables for a test of an installation that cannot write them.
plain-tables: $(PEERS)/.installed $(VENV)/.installed
	$(IN_PEERS) tests/peers/plain_tables.py write "$(TABLES)"

ifdef BASELINE
# Compares with that commit instead of the peers, and stores nothing. ONLY chooses workloads by their names.
BASELINE_COMMIT := $(or $(shell git rev-parse -q --verify "$(BASELINE)^{commit}"),$(error $(BASELINE) is no commit))
BASELINE_SITE := .bench/framefeed-$(BASELINE_COMMIT)

bench: $(PEERS)/.installed $(VENV)/.installed $(BASELINE_SITE)
	$(IN_PEERS) benchmarks/baseline.py $(BASELINE_SITE) $(filter-out rlds_speed bags_speed look_ahead images derived_columns hdf5_speed zarr_speed openpi_speed,$(BENCHMARKS)) --only "$(ONLY)"

else
bench: $(PEERS)/.installed $(VENV)/.installed .peers/torchcodec .bench/framefeed-$(RELEASE) \
		$(if $(filter rlds_speed,$(BENCHMARKS)),$(TENSORFLOW)/.installed)
	set -e; for name in $(filter-out rlds_speed,$(BENCHMARKS)); do $(IN_PEERS) benchmarks/$$name.py; done
	$(if $(filter rlds_speed,$(BENCHMARKS)),$(IN_TENSORFLOW) benchmarks/rlds_speed.py)
	$(IN_PEERS) benchmarks/report.py
endif

# The same Python builds both kernels, so they have the same compiler and flags.
.bench/framefeed-%: | $(VENV)/.installed
	FRAMEFEED_REQUIRE_KERNEL=1 $(VENV)/bin/python -m pip install -q --no-deps --target $@ "git+file://$(CURDIR)@$*"

.peers/torchcodec: | $(PEERS)/.installed
	$(PEERS)/bin/uv pip install -q --compile-bytecode --python $(PEERS)/bin/python --no-deps --target $@ "torchcodec==1.0.*"

# These two run on the Python given, which needs a CUDA build of torch, psutil and `pip install -e .`.
test-gpu:
	FRAMEFEED_REQUIRE_GPU=1 $(PYTHON) tests/gpu/test_gpu_hardware.py $(GPU_TESTS)

bench-gpu:
	$(PYTHON) benchmarks/gpu_training.py
	$(PYTHON) benchmarks/gpu.py

$(VENV)/.installed: pyproject.toml setup.py $(wildcard src/framefeed/pixels/native/*)
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install -q -e .
	touch $@

$(VENV)/.testing: $(VENV)/.installed
	$(VENV)/bin/python -m pip install -q $(TEST_PACKAGES)
	touch $@

$(VENV)/.documenting: $(VENV)/.installed
	$(VENV)/bin/python -m pip install -q -e ".[docs]"
	touch $@

# torchcodec needs FFmpeg's shared libraries, and the remote benchmark SeaweedFS: both come from conda-forge.
$(PEERS):
	@test -n "$(CONDA)" || { echo "The peers need micromamba, mamba or conda on PATH."; exit 1; }
	$(CONDA) create -q -y -p $(CURDIR)/$(PEERS) -c conda-forge python=3.12 "ffmpeg<9" seaweedfs uv

# TensorFlow gets an environment of its own, since it pins h5py. It cannot be imported with NumPy 2.6.
$(TENSORFLOW)/.installed: pyproject.toml Makefile | $(PEERS)
	$(PEERS)/bin/uv venv -q --allow-existing --python $(PEERS)/bin/python $(TENSORFLOW)
	$(PEERS)/bin/uv pip install -q --compile-bytecode --python $(TENSORFLOW)/bin/python -r pyproject.toml \
		tensorflow-cpu==2.22.1 tensorflow-datasets==4.9.10 "numpy<2.6" hypothesis psutil pytest pytest-timeout
	touch $@

# pypaimon pins a PyArrow that lerobot refuses, and openpi-client a NumPy, so they come without their pins.
# Without bytecode, every new contender would compile torch again, and late imports would be timed as compilation.
$(PEERS)/.installed: pyproject.toml Makefile | $(PEERS)
	$(PEERS)/bin/uv pip install -q --compile-bytecode --python $(PEERS)/bin/python -r pyproject.toml --extra test \
		"lerobot[dataset,lancedb,training]==0.7.1" py-spy s3fs hflow "mcap-frames[decode]" jax
	$(PEERS)/bin/uv pip install -q --compile-bytecode --python $(PEERS)/bin/python --no-deps lerobot-lancedb openpi-client \
		pypaimon==2.1.0 "cachetools<6" fastavro isal pyroaring readerwriterlock cramjam polars==1.44.2 polars-runtime-32==1.44.2
	touch $@
