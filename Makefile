PYTHON ?= python3
BIN := .venv/bin
WHEELS := .cache/wheels
PYTHONS := 3.11 3.12 3.13 3.14
SDKS := .cache/sdks
POETRY := .cache/poetry
GALLERY := .cache/gallery
SHIPPING := manifests/mcp-servers/shipping
# Each has its own target.
APART := tests/cpython tests/gallery tests/vm
# These need the machine to themselves.
BENCH_TESTS := tests/benchmarks tests/enclave/bench
COMPILE := $(BIN)/uv pip compile --quiet --generate-hashes --no-header --universal --python-version 3.11

.PHONY: demo test test-slow test-gramine test-gallery test-cpython test-postgres test-pythons test-vm test-vm-conformance test-host test-sgx bench lint check setup system-packages lock

demo: setup  ## Run the example agent, attested and confined
	@$(BIN)/python scripts/demo.py

test: setup $(WHEELS)/.ready  ## The quick suite
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

test-sgx: setup $(WHEELS)/.ready  ## The conformance suite under gramine-sgx; fails without SGX
	ENCLAVE_TEST_SGX=1 $(BIN)/pytest tests/enclave/run/test_conformance.py

bench: setup  ## The overhead against a plain container
	@scripts/system-packages.sh runc podman strace tinyproxy-bin
	$(BIN)/enclave bench

test-slow: setup $(WHEELS)/.ready $(SDKS)/.ready $(POETRY)/.ready  ## Installation, large packages and load
	$(BIN)/pytest -n 2 --dist loadfile -m "slow and not gramine" $(addprefix --ignore ,$(APART) $(BENCH_TESTS))
	$(BIN)/pytest -m "slow and not gramine" $(BENCH_TESTS)

test-gramine: setup $(WHEELS)/.ready $(SDKS)/.ready  ## The slow tests under gramine-direct; fails without Gramine
	@command -v gramine-sgx-sign >/dev/null || { echo "Install Gramine 1.9: see docs/how-to/run-on-sgx.md."; exit 1; }
	$(BIN)/pytest -n 2 --dist loadfile -m "slow and gramine" $(addprefix --ignore ,$(APART))

test-gallery: setup $(GALLERY)/.ready  ## The examples in manifests/, on sim and under Gramine; or BACKEND=sim
	$(BIN)/pytest -n 2 --dist loadfile tests/gallery -k "$(BACKEND)"

test-cpython: setup $(WHEELS)/.ready  ## CPython's own tests, natively and inside; or BACKEND=gramine-direct
	@$(BIN)/python -c 'import test.test_os' 2>/dev/null || \
		scripts/system-packages.sh "lib$$(basename .venv/lib/python3.*)-testsuite"
	$(BIN)/pytest tests/cpython -k "$(or $(BACKEND),sim)"

test-postgres: setup $(WHEELS)/.ready  ## The broker's, relay's and jobs' tests again, on PostgreSQL
	$(BIN)/pytest -n 2 --dist loadfile --store postgres -m "not gramine" tests/attest/broker tests/attest/relay --ignore tests/attest/broker/replicas

test-pythons: setup  ## The main job again, on conda-forge's build of each supported Python
	@scripts/test-pythons.sh $(PYTHONS)
	@$(MAKE) --no-print-directory -j 2 --keep-going --output-sync $(PYTHONS:%=test-python-%)

test-python-%: .cache/venvs/%/.ready
	@.cache/venvs/$*/bin/python -m compileall -q attest enclave sim
	.cache/venvs/$*/bin/python -m pytest -p no:cacheprovider tests/pythons

test-vm: setup $(WHEELS)/.ready  ## The confidential VM's image and backend, booted in qemu
	@scripts/system-packages.sh debian-archive-keyring dnsmasq-base iproute2 mmdebstrap ovmf qemu-system-x86
	@$(BIN)/python -m tests.vm.prepare
	$(BIN)/pytest -n 2 --dist loadfile tests/vm

test-vm-conformance: setup $(WHEELS)/.ready  ## The conformance suite on --backend vm, with a boot for each run
	@scripts/system-packages.sh debian-archive-keyring mmdebstrap ovmf qemu-system-x86
	@$(BIN)/python -m tests.vm.prepare
	ENCLAVE_TEST_VM=1 $(BIN)/pytest --timeout 900 tests/enclave/run/test_conformance.py

test-host: setup  ## The systemd units, the limits and a PCR policy, on Debian 13 in qemu
	@scripts/system-packages.sh debian-archive-keyring e2fsprogs mmdebstrap ovmf qemu-system-x86
	$(BIN)/pytest --verbose --timeout 3600 tests/host

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check: lint test test-slow test-gallery test-cpython test-postgres test-pythons test-vm  ## All that CI runs

# Compiled here because PYTHONDONTWRITEBYTECODE, common in containers, would slow every start.
setup: .venv/.ready
	@$(BIN)/python -m compileall -q attest enclave sim

system-packages:
	@PYTHON=$(PYTHON) scripts/system-packages.sh

.venv/.ready: requirements/bootstrap.txt requirements/dev.txt pyproject.toml | system-packages
	@echo "Setting up .venv (tpm2-pytss compiles for half a minute the first time)"
	@$(PYTHON) -m venv .venv
	@$(BIN)/python -m pip install --quiet --require-hashes -r requirements/bootstrap.txt
	@$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --require-hashes -r requirements/dev.txt
	@$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --no-build-isolation -e .
	@touch $@

# Tests build bundles from these wheels, so that they reach no package index themselves.
$(WHEELS)/.ready: requirements/test-agents.txt | setup
	@rm -rf $(WHEELS)
	@$(BIN)/python -m pip download --quiet --require-hashes --no-deps -d $(WHEELS) -r $<
	@for version in 3.13 3.14; do $(BIN)/python -m pip download --quiet --require-hashes --no-deps \
		-d $(WHEELS) --only-binary :all: --python-version $$version -c $< cffi || exit; done
	@touch $@

# Providers' SDKs: as wheels for bundles, and installed apart from our own packages.
$(SDKS)/.ready: requirements/test-sdks.txt | setup
	@rm -rf $(SDKS)
	@$(BIN)/python -m pip download --quiet --require-hashes --no-deps -d $(SDKS)/wheels -r $<
	@$(BIN)/uv venv --quiet --python $(BIN)/python $(SDKS)/venv
	@$(BIN)/uv pip install --quiet --no-config --python $(SDKS)/venv/bin/python --compile-bytecode --no-index --no-deps $(SDKS)/wheels/*
	@touch $@

# Poetry itself, which writes the lock files of the tests' projects.
$(POETRY)/.ready: requirements/test-poetry.txt | setup
	@rm -rf $(POETRY)
	@$(BIN)/uv venv --quiet --python $(BIN)/python $(POETRY)
	@$(BIN)/uv pip install --quiet --python $(POETRY)/bin/python --compile-bytecode --require-hashes -r $<
	@touch $@

# CrewAI needs other versions than the rest, so it has its own pins. npm checks its lock's hashes.
$(GALLERY)/.ready: requirements/test-gallery.txt requirements/test-crewai.txt $(SHIPPING)/package-lock.json | setup
	@command -v npm >/dev/null || scripts/system-packages.sh nodejs npm
	@rm -rf $(GALLERY)
	@for each in gallery crewai; do $(BIN)/python -m pip download --quiet --require-hashes --no-deps \
		-d $(GALLERY)/$$each -r requirements/test-$$each.txt || exit; done
	@cp $(SHIPPING)/package*.json $(GALLERY)
	@npm ci --prefix $(GALLERY) --ignore-scripts --no-audit --no-fund --no-update-notifier >/dev/null
	@touch $@

# Without optimisation, tpm2-pytss compiles in a third of the time.
.PRECIOUS: .cache/venvs/%/.ready
.cache/venvs/%/.ready: requirements/dev.txt requirements/test-agents.txt
	@$(BIN)/uv venv --quiet --clear --python .cache/pythons/$*/bin/python$* $(@D)
	@CFLAGS=-O0 $(BIN)/uv pip install --quiet --python $(@D) --compile-bytecode --require-hashes -r $<
	@$(BIN)/uv pip install --quiet --python $(@D) --no-deps --no-build-isolation -e .
	@$(@D)/bin/python -m pip download --quiet --require-hashes --no-deps -d $(@D)/wheels -r requirements/test-agents.txt
	@touch $@

lock: setup $(POETRY)/.ready  ## Write requirements/*.txt again, after a change of dependencies
	$(COMPILE) pyproject.toml --all-extras --group dev -o requirements/dev.txt
	$(COMPILE) requirements/bootstrap.in -c requirements/dev.txt -o requirements/bootstrap.txt
	$(COMPILE) requirements/test-agents.in -o requirements/test-agents.txt
	$(COMPILE) requirements/test-sdks.in -o requirements/test-sdks.txt
	$(COMPILE) requirements/test-poetry.in -o requirements/test-poetry.txt
	$(COMPILE) requirements/test-gallery.in manifests/crewai/pyproject.toml -o requirements/test-crewai.txt
	POETRY_VIRTUALENVS_CREATE=false $(POETRY)/bin/poetry --quiet -C manifests/pydantic-ai lock
	awk -F '"' '/^name = / {name = $$2} /^version = / {print name "==" $$2}' manifests/pydantic-ai/poetry.lock >.cache/poetry-pins.txt
	$(COMPILE) requirements/test-gallery.in manifests/langgraph/pyproject.toml manifests/pydantic-ai/pyproject.toml \
		manifests/openai-agents/requirements.txt manifests/mcp-servers/requirements.txt \
		-c .cache/poetry-pins.txt --no-annotate -o requirements/test-gallery.txt
