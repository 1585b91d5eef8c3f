PYTHON ?= python3
VENV ?= .venv
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
TOOLCHAINS = glslang shaderc mesa-lavapipe=26.2 libvulkan-loader vulkan-validation-layers=1.4.341 hip-runtime-amd=6.3.3

# The tests start many processes, each of which would otherwise compile its modules and tkc's grammar anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint toolchains clean

demo: $(VENV)/installed
	$(VENV)/bin/tkc run examples/matmul.tk --check
	$(VENV)/bin/tkc bench examples/matmul.tk

test: $(VENV)/installed-dev
	$(VENV)/bin/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(VENV)/installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy -p tkc

toolchains: .toolchains/lib/libhiprtc.so

clean:
	rm -rf $(VENV) .toolchains build dist *.egg-info

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable .
	touch $@

$(VENV)/installed-dev: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --no-compile --editable ".[dev,vulkan,hip,cuda,lsp]"
	touch $(VENV)/installed $@

.toolchains/lib/libhiprtc.so:
	$(if $(CONDA),,$(error the toolchains come from conda-forge: install micromamba, mamba or conda first))
	rm -rf .toolchains
	$(CONDA) create --quiet --yes --prefix "$(CURDIR)/.toolchains" --override-channels -c conda-forge $(TOOLCHAINS)
