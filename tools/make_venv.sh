#!/usr/bin/env bash
# Makes or updates a virtual environment that departs from the pinned versions.
#
#   tools/make_venv.sh FOLDER PYTHON PINNED REQUIREMENT...
#
# PYTHON is a version such as 3.12; if it is empty or not installed, .venv's is used. PINNED is
# "all", or the names of the pinned packages to install. Each REQUIREMENT replaces its package's
# pin, and gets the newest release that it allows.
set -euo pipefail
cd "$(dirname "$0")/.."
folder=$1 version=$2 pinned=$3
shift 3
uv=.venv/bin/uv

if [ ! -x "$folder/bin/python" ]; then
  python=
  if [ -n "$version" ]; then
    python=$($uv python find --system --no-project "$version" 2>/dev/null ||
      PYENV_VERSION=$version pyenv which python 2>/dev/null) ||
      echo "Python $version is not installed, so $folder gets $(.venv/bin/python -V)." >&2
  fi
  $uv venv --quiet --no-project --clear --python "${python:-.venv/bin/python}" "$folder"
fi

names=("${@%%[=<>]*}")
pins=$folder/pins.txt
grep -h '^[a-z].*==' requirements-demo.txt requirements-dev.txt |
  grep -vE "^($(IFS='|' && echo "${names[*]}"))==" >"$pins"
if [ "$pinned" = all ]; then
  wanted=(-r "$pins")
else
  read -ra wanted <<<"$pinned"
fi
$uv pip install --quiet --python "$folder/bin/python" -c "$pins" \
  "${names[@]/#/--upgrade-package=}" "${wanted[@]}" "$@" -e .
