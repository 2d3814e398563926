PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The last generator whose code loads on protobuf 4.25. It cannot share our environment.
PROTOC := $(BIN)/uv tool run --quiet --python '>=3.10,<3.13' --from grpcio-tools==1.62.3 \
	--with mypy-protobuf==3.6.0 --with protobuf==4.25.3 python -m grpc_tools.protoc
GENERATED ?= client

.PHONY: demo serve test test-slow lint protos check-protos

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

serve: $(VENV)/.base
	$(BIN)/convcache-server serve

test: $(VENV)/.test
	$(BIN)/pytest -n 2 $(ARGS)

test-slow: $(VENV)/.test
	$(BIN)/pytest -n 2 -m slow $(ARGS)

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/buf lint

protos: $(VENV)/.lint
	$(PROTOC) -Iprotos --python_out=$(GENERATED) --mypy_out=quiet:$(GENERATED) \
		protos/convcache/v1/*.proto
	$(PROTOC) -Iprotos --grpc_python_out=$(GENERATED) --mypy_grpc_out=quiet:$(GENERATED) \
		protos/convcache/v1/service.proto

check-protos:
	fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(MAKE) protos GENERATED="$$fresh" && \
		diff -r -x __init__.py -x __pycache__ "$$fresh/convcache/v1" client/convcache/v1

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/python -m pip install --quiet --editable '.[server,postgres]'
	touch $@

# One stamp for each dependency group of pyproject.toml.
$(VENV)/.demo $(VENV)/.test $(VENV)/.lint: $(VENV)/.%: $(VENV)/.base
	$(BIN)/python -m pip install --quiet --group $*
	touch $@
