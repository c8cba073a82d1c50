#!/usr/bin/env bash
# Sets everything up, then trains the demo under horovodrun on RANKS ranks (default 2).
# Arguments are overrides, such as epochs=12.
set -euo pipefail
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
"$root/launch/setup.sh"
export PATH="$root/.venv/bin:$PATH"
exec horovodrun -np "${RANKS:-2}" python -m hvdtrain "$@"
