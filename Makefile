PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The last generator whose code loads on protobuf 4.25. It cannot share our environment.
PROTOC := $(BIN)/uv tool run --quiet --python '>=3.10,<3.13' --from grpcio-tools==1.62.3 \
	--with mypy-protobuf==3.6.0 --with protobuf==4.25.3 python -m grpc_tools.protoc
GENERATED ?= client
# More than there are cores in CI, since many tests wait for a timeout or a lease.
WORKERS ?= 4

# PyTorch's CUDA build and each release of JAX need an environment of their own.
JAX_RELEASES := 0.10.2 0.12.1
JAX_PYTHON ?= python3.12
export FRAMEWORK_VENVS ?= $(VENV)

.PHONY: demo serve test test-slow test-image bench frameworks lint save-release protos check-protos

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

serve: $(VENV)/.base
	$(BIN)/convcache-server serve

test: $(VENV)/.test
	$(BIN)/pytest -n $(WORKERS) --dist worksteal $(ARGS)

test-slow: $(VENV)/.test
	$(BIN)/pytest -n $(WORKERS) --maxschedchunk 1 -m slow $(ARGS)

test-image: $(VENV)/.test
	$(BIN)/pytest -m slow tests/project/test_image.py

bench: $(VENV)/.bench
	PYTHONPATH=benchmarks:tests $(BIN)/python -m speed $(ARGS)

frameworks: $(VENV)/.frameworks $(JAX_RELEASES:%=$(FRAMEWORK_VENVS)/jax-%/.installed) \
	$(FRAMEWORK_VENVS)/torch-cuda/.installed $(FRAMEWORK_VENVS)/miopen/.installed

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/buf lint
	for saved in tests/releases/*/protos.binpb; do $(BIN)/buf breaking --against $$saved || exit; done

save-release: $(VENV)/.test $(VENV)/.lint
	PYTHONPATH=tests:benchmarks $(BIN)/python -m releases.save

protos: $(VENV)/.lint
	$(PROTOC) -Iprotos --python_out=$(GENERATED) --mypy_out=quiet:$(GENERATED) \
		protos/convcache/*/*.proto
	$(PROTOC) -Iprotos --grpc_python_out=$(GENERATED) --mypy_grpc_out=quiet:$(GENERATED) \
		protos/convcache/v1/service.proto

check-protos:
	fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(MAKE) protos GENERATED="$$fresh" && \
		for file in $$(cd client && echo convcache/*/*_pb2*); do \
			diff "$$fresh/$$file" "client/$$file" && rm "$$fresh/$$file" || exit; \
		done && ! find "$$fresh" -type f | grep .

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/python -m pip install --quiet --editable '.[server,postgres,xla]'
	touch $@

# One stamp for each dependency group of pyproject.toml.
$(addprefix $(VENV)/., demo test bench lint frameworks): $(VENV)/.%: $(VENV)/.base
	$(BIN)/python -m pip install --quiet --group $*
	touch $@

# JAX gets only ptxas and libdevice of its own. The stand-in supplies the rest of CUDA.
$(FRAMEWORK_VENVS)/jax-%/.installed:
	$(JAX_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile \
		jax==$* jaxlib==$* jax-cuda13-pjrt==$* jax-cuda13-plugin==$*
	$(@D)/bin/python -m pip install --quiet --no-deps nvidia-cuda-nvcc==13.0.88 nvidia-nvvm==13.0.88
	touch $@

$(FRAMEWORK_VENVS)/torch-cuda/.installed: $(VENV)/.base
	$(PYTHON) -m venv $(@D)
	$(BIN)/python -m pip --python $(@D)/bin/python install --quiet --no-compile --group torch-cuda
	touch $@

# Debian sid moves, and other systems have no apt. If this fails, MIOpen's tests skip and say so.
$(FRAMEWORK_VENVS)/miopen/.installed:
	-tests/support/hip/install.sh $(@D) && touch $@
