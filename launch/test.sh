#!/usr/bin/env bash
# Sets everything up, then runs the linters and the tests.
# Arguments go to pytest: `launch/test.sh -m 'not slow'` is the fast tier.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
launch/setup.sh
export PATH="$PWD/.venv/bin:$PATH"
python -m pip show --quiet keras-hub 2>/dev/null || python -m pip install --quiet --editable '.[test-hub]' ||
  echo "warning: keras-hub could not be installed here, so the tests of its exports will skip." >&2
ruff check .
ruff format --check .
mypy
lint-imports --no-cache --no-logo
python -m compileall -q hvdtrain  # Or each of the tests' many processes may compile it again.
# Three files at a time keep two cores busy, since many tests wait for a job to start or for a time limit.
exec pytest -n 3 --dist loadfile "$@"
