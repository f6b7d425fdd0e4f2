# Sourced by the other scripts. Moves to the repository's root, and defines
# prepare EXTRAS, which builds and installs the package in .venv and activates that.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

prepare() {
	[[ -x .venv/bin/pip ]] || "${PYTHON:-python3}" -m venv .venv
	source .venv/bin/activate
	echo "Building and installing into .venv (the first time, this downloads torch)" >&2
	pip install --quiet --editable ".[$1]"
}
