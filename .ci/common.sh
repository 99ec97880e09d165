# shellcheck shell=bash
# For the scripts beside it: the checkout as working directory, a scratch folder, uv and `install`.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# uv installs no bytecode, and without it each new process takes seconds to import JAX.
export PYTHONPYCACHEPREFIX="$scratch/bytecode" PYTHONDONTWRITEBYTECODE=

python3 -m venv "$scratch/tools"
"$scratch/tools/bin/pip" install --quiet uv
uv="$scratch/tools/bin/uv"

interpreter() {  # pyenv's shims exist even for versions that they will not run.
  local managed
  managed=$(compgen -G "${PYENV_ROOT:-$HOME/.pyenv}/versions/$1.*/bin/python" | sort -V | tail -n 1) || true
  echo "${managed:-$1}"
}

install() {  # VERSION[-NAME] REQUIREMENT...: a fresh environment, in $scratch/VERSION[-NAME].
  local place=$scratch/$1 version=${1%%-*}
  shift
  "$uv" venv --quiet --clear --python "$(interpreter "$version")" "$place"
  "$uv" pip install --quiet --python "$place" "$@"
}
