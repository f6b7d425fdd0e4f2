# Sourced by the other scripts. Moves to the repository's root, and defines
# prepare EXTRAS, which builds and installs the package in .venv and activates that.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# The Go tests of a model's gate, which the slow routes leave to the plain ones.
gates='^Test(Ranks|Reader(That|Does|Is)|WriterThat|Digest|StreamHas|ModelService|ModelAllocates)'

prepare() {
	unset PYTHONDONTWRITEBYTECODE # modules are compiled as they are first imported, and kept
	[[ -x .venv/bin/pip ]] || "${PYTHON:-python3}" -m venv .venv
	source .venv/bin/activate
	[[ -z ${RDMA_PREPARED-} ]] || return 0
	echo "Building and installing into .venv (the first time, this downloads torch)" >&2
	pip install --quiet --no-compile --editable ".[$1]"
}

# find_headers puts on CPATH the real headers that our declarations and the stand-ins are checked against:
# CUDA's from torch's packages, and rdma-core's from _build/rdma-core if that is there.
find_headers() {
	local packages
	packages=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
	mkdir -p _build/include
	ln -sfn "$packages/triton/backends/nvidia/include/crt" _build/include/crt
	[[ ! -d _build/rdma-core ]] || ln -sfn "$PWD/_build/rdma-core/include/infiniband" _build/include/infiniband
	for directory in "$PWD/_build/include" "$packages"/nvidia/{cu1?,cuda_runtime}/include; do
		[[ ! -d $directory ]] || export CPATH=${CPATH:+$CPATH:}$directory
	done
}

# The time limit is for a whole package, which may share the machine with other suites.
test_go() { go test -race -count=1 -timeout 30m ./...; }

# conda_forge NAME PACKAGE installs into _build/NAME.
conda_forge() { [[ -d _build/$1 ]] || micromamba create --quiet --yes --prefix "$PWD/_build/$1" --channel conda-forge "$2" >/dev/null; }

lint_go() {
	local version=2.12.2
	if command -v micromamba >/dev/null; then
		conda_forge linter golangci-lint=$version
	else
		GOBIN=$PWD/_build/linter/bin go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$version
	fi
	_build/linter/bin/golangci-lint run
}
