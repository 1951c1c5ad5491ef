# Each target makes its own virtual environment, with only what it needs.
PYTHON ?= python3

.PHONY: demo test bench clean
.PRECIOUS: .venv-%/installed

demo: .venv-demo/installed
	.venv-demo/bin/python examples/scan.py

test: .venv-test/installed
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/pytest -q -n auto --maxprocesses 8

bench: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks $(SECTIONS)

.venv-%/installed: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	touch $@

clean:
	rm -rf .venv-* build
