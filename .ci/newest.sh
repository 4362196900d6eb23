#!/usr/bin/env bash
# Install jaxrl as a user would, on Python 3.12 with no lock file, and train a step.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)

find_python() {
  local where='import sys; print(sys.executable)'
  # pyenv's python3.12 runs only if that version is selected.
  python3.12 -c "$where" 2>/dev/null || PYENV_VERSION=3.12 python3.12 -c "$where" 2>/dev/null
}

if ! python=$(find_python); then
  echo "make test-newest needs Python 3.12: install it, and put python3.12 on the PATH." >&2
  exit 1
fi

# Away from the checkout, only the installed copy can be imported.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

"$python" -m venv venv
venv/bin/pip install --quiet --disable-pip-version-check --no-compile "$checkout" pytest
venv/bin/pip list --disable-pip-version-check --format=freeze | grep -E '^(jax|jaxlib|flax)=='

export JAX_PLATFORMS=cpu
export TPU_SKIP_MDS_QUERY=1
export JAX_ENABLE_COMPILATION_CACHE=false
venv/bin/jaxrl train --config="$checkout/configs/quickstart.py" --config.run.max_steps=1 --workdir=run
grep -q '"train/updates": 1,' run/summary.json

# The jax of the lock file cannot interpret the kernels for Hopper GPUs.
cp "$checkout"/tests/kernels/test_{paged,experts}.py .
venv/bin/pytest -q test_paged.py test_experts.py -k hopper

# The tracing of users' losses depends on how this jax holds a function's constants.
cp "$checkout/tests/trainer/test_traced_loss.py" .
venv/bin/pytest -q test_traced_loss.py
