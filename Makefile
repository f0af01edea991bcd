# Every target sets up what it needs. Only Python 3.15, make and a C compiler have to be installed.
PYTHON ?= python3
PORT ?= 8000
BIN := .venv/bin

.PHONY: diagnose demo serve test lint setup

serve: setup
	$(BIN)/tmdiag serve --port $(PORT)

# make diagnose FILE=my.csv ARGS="--label outcome"
diagnose: setup
	@$(BIN)/tmdiag diagnose "$${FILE:?name your table, as in make diagnose FILE=my.csv}" $(ARGS)

demo: setup
	@$(BIN)/tmdiag demo

# The tests start many processes, which would each compile the source where no bytecode is kept.
test: setup
	$(BIN)/python -m compileall -q service tmdiag
	$(BIN)/pytest --numprocesses 3 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

setup: .venv/installed

define CHECK_PLATFORM
import os, platform, shutil, sys, sysconfig
if sys.version_info[:2] != (3, 15):
    sys.exit("The pinned packages need Python 3.15, not %s. Name it: make PYTHON=python3.15" % platform.python_version())
if (sys.platform, platform.machine()) == ("darwin", "x86_64"):
    sys.exit("numba has no build for Intel Macs, or for an Intel Python on Apple silicon. Use docker compose up.")
if sys.platform == "linux" and platform.libc_ver()[0] != "glibc":
    sys.exit("numba has no build for a Linux without glibc, such as Alpine. Use docker compose up.")
compiler = (os.environ.get("CC") or sysconfig.get_config_var("CC")).split()[0]
if not shutil.which(compiler):
    sys.exit("clevercsv is built from source, and the C compiler %s is missing. Install it (apt-get install gcc libc6-dev, or xcode-select --install), or set CC." % compiler)
if not os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h")):
    sys.exit("clevercsv is built from source, and Python.h is missing. Install Python's headers (apt-get install python3.15-dev).")
endef
export CHECK_PLATFORM

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c "$$CHECK_PLATFORM"
	@test -d .venv/lib/python3.15 || $(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --only-binary numba,llvmlite,numpy,scipy --constraint constraints.txt --editable '.[dev]'
	touch $@
