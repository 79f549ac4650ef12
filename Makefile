# Debian or Ubuntu on x86-64. Targets that run VMs need root, and use sudo if you are not.
PYTHON ?= python3
SUDO := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env)
BIN := .venv/bin
PACKAGES := debian-archive-keyring e2fsprogs iproute2 mmdebstrap nftables python3-venv util-linux zstd
BENCH_PACKAGES := patchelf skopeo umoci
TEST_PACKAGES := $(BENCH_PACKAGES) chromium fonts-dejavu-core shellcheck systemd $(if $(shell command -v npm),,npm)

.PHONY: setup setup-tests demo serve dist test test-unit test-cluster test-lab chaos bench bench-full lint types fmt lock

setup: .venv/installed
	@$(call install,$(PACKAGES))

setup-tests: setup
	@$(call install,$(TEST_PACKAGES))

.venv/installed: pyproject.toml constraints.txt
	@$(call install,$(PACKAGES))
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: setup
	$(SUDO) $(BIN)/python -m tests.running_server $(BIN)/python examples/best_of_eight.py

serve: setup
	$(SUDO) $(BIN)/aenv-server

dist: setup
	@$(call install,patchelf)
	$(BIN)/python deploy/bundle.py dist

test: setup-tests lint types
	$(SUDO) $(BIN)/python -m tests.downloads
	$(SUDO) $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
	$(SUDO) $(BIN)/pytest tests/cluster

test-unit: setup-tests
	$(SUDO) $(BIN)/pytest tests/unit

# With ALL=1, every single-node test that can runs through a gateway too.
test-cluster: setup-tests
	$(SUDO) env AENV_TEST_ALL=$(ALL) $(BIN)/pytest tests/cluster

# In an emulated machine with KVM, ublk and cgroup v2. CI runs SUITE=short.
test-lab: setup-tests
	$(SUDO) $(BIN)/python -m tests.lab --suite $(or $(SUITE),core)

# SUITES names some, or is "long" for those that only bench-full runs.
bench: setup
	@$(call install,$(BENCH_PACKAGES))
	$(SUDO) $(BIN)/python -m benches $(SUITES)

bench-full: SUITES = quick long
bench-full: bench

chaos: setup-tests
	$(SUDO) $(BIN)/python -m tests.downloads
	$(SUDO) $(BIN)/python -m tests.chaos $(CHAOS)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports

types: setup
	$(BIN)/mypy

fmt: setup
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

lock:
	rm -rf .cache/lock && $(PYTHON) -m venv .cache/lock
	.cache/lock/bin/pip install --quiet --editable '.[dev]'
	.cache/lock/bin/pip list --format=freeze --exclude-editable --exclude pip --exclude setuptools > constraints.txt

install = if [ "$$(dpkg-query -W -f '$${db:Status-Status}\n' $(1) 2>/dev/null | grep -cx installed)" != $(words $(1)) ]; then \
	$(SUDO) apt-get update -qq && \
	$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends $(1); fi
