PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
DEV_INSTALLED := .venv/dev-installed

.PHONY: demo test test-faults test-redpanda soak lint bench schemas lock

demo: $(INSTALLED)  ## Start the local stack and read this machine's inventory back from it
	@$(BIN)/stocktake demo

test: $(DEV_INSTALLED)  ## Run the tests, on real servers that they start themselves
	$(BIN)/pytest -m "not slow"

test-faults: $(DEV_INSTALLED)  ## Run the long fault scenarios
	$(BIN)/pytest -m slow

soak: $(DEV_INSTALLED)  ## Random faults under load
	$(BIN)/python -m tests.faults.soak

test-redpanda: $(DEV_INSTALLED)  ## Run the tests against the servers of docker/
	docker/test.sh

lint: $(DEV_INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(DEV_INSTALLED)  ## Race the alternatives. Choose with: make bench ONLY="ingest bundles"
	$(BIN)/python -m bench $(ONLY)

schemas:  ## Regenerate what is derived from the .proto files and the kinds
	$(BIN)/python -m grpc_tools.protoc -Ischemas --include_imports -oschemas/descriptors.binpb \
		$(sort $(wildcard schemas/seagull/*/v1/*.proto))
	$(BIN)/python -m stocktake.inventory.json_schema > schemas/record.schema.json

lock:  ## Needs uv
	uv pip compile --quiet --universal --python-version 3.11 --extra dev --no-header --no-annotate \
		pyproject.toml -o requirements.lock

$(INSTALLED): pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -c requirements.lock -e .
	@touch $@

$(DEV_INSTALLED): $(INSTALLED)
	$(BIN)/pip install --quiet --disable-pip-version-check -c requirements.lock -e '.[dev]'
	@touch $@
