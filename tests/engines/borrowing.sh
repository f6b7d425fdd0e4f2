# Sourced, after scripts/environment.sh and prepare, for the engines that can run on .venv's torch.

# borrow NAME REQUIREMENT... installs into _build/NAME whatever .venv lacks for those, and activates it.
borrow() {
	local home=$PWD/_build/$1 packages='import sysconfig; print(sysconfig.get_path("purelib"))'
	shift
	if [[ ! -f $home/requirements || $(<"$home/requirements") != "$*" ]]; then
		echo "Installing $* into $home" >&2
		python -m venv --without-pip "$home"
		python -c "$packages" >"$("$home/bin/python" -c "$packages")/borrowed.pth"
		"$home/bin/python" -m pip install --quiet --no-compile "$@"
		echo "$*" >"$home/requirements"
	fi
	source "$home/bin/activate"
}

# run_contained DIRECTORY ARGUMENT... runs its tests, or after "bench" its bench.py. The engines listen on every
# interface, so they get a network that has only loopback. No process outlives the run.
run_contained() {
	local directory=$PWD/$1 user=() command
	shift
	command=(-m pytest --disable-plugin-autoload -p pytest_timeout --timeout 900 "$directory" "$@")
	[[ ${1-} != bench ]] || command=("$directory/bench.py" "${@:2}")
	((EUID == 0)) || user=(--map-root-user)
	export PYTHONPATH=$PWD/python:$PWD/examples/engines:$directory
	export GLOO_SOCKET_IFNAME=lo MONARCH_RDMA_HOST=127.0.0.1 OMP_NUM_THREADS=1 CUDA_VISIBLE_DEVICES=
	# The shell stays, to reap orphans.
	exec unshare "${user[@]}" --net --pid --fork --kill-child --mount-proc \
		sh -ec 'ip link set lo up; python "$@"; exit' sh "${command[@]}"
}
