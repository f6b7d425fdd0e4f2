import shutil
import socket
from pathlib import Path

import pytest

import monarch_rdma
from monarch_rdma import RDMABuffer, RDMAUnavailableError, configure, configured, get_rdma_backend
from support import pattern, read, run, run_script

pytestmark = pytest.mark.host_only


def test_route_follows_the_settings_from_the_next_call(spawn):
    buffer = spawn("memory").expose(8)
    assert buffer.transport == "memory"
    with configured(rdma_disable_memory_transport=True, rdma_disable_ibverbs=True):
        assert (buffer.transport, read(buffer)) == ("tcp", pattern(8))
        with (
            configured(rdma_allow_tcp_fallback=False),
            pytest.raises(RDMAUnavailableError, match="this process"),
        ):
            read(buffer)
    assert buffer.transport == "memory"


def test_no_backend_says_how_to_get_one():
    with configured(rdma_allow_tcp_fallback="off", rdma_disable_ibverbs=True):
        assert get_rdma_backend() == "none"
        advice = r"RDMA is not available.*configure\(rdma_allow_tcp_fallback=True\)"
        with pytest.raises(RDMAUnavailableError, match=advice):
            RDMABuffer(bytearray(8))
    assert get_rdma_backend() != "none"


def test_unknown_setting_suggests_the_nearest():
    with pytest.raises(ValueError, match="did you mean 'rdma_allow_tcp_fallback'"):
        configure(allow_tcp_falback=True)


@pytest.mark.parametrize("bad", [{"rdma_max_chunk_size_mb": 0}, {"rdma_port": "x"}, {"rdma_host": [1]}])
def test_bad_value_is_named_and_changes_nothing(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        configure(rdma_allow_tcp_fallback=False, rdma_disable_ibverbs=True, **bad)
    assert get_rdma_backend() != "none"


def test_monarchs_internal_settings_are_accepted():
    with configured(rdma_qps_per_cq=4, rdma_runtime_worker_threads=2, rdma_cq_poller_per_device=True):
        assert get_rdma_backend() != "none"


def test_environment_wins_over_configure(spawn):
    peer = spawn("tcp", rdma_allow_tcp_fallback="No")
    assert peer("configure(rdma_allow_tcp_fallback=True); get_rdma_backend()") == "none"


def test_environment_set_after_the_import_counts(spawn):
    assert spawn("tcp")("os.environ['MONARCH_RDMA_ALLOW_TCP_FALLBACK'] = '0'; get_rdma_backend()") == "none"


def test_bad_environment_variable_is_named(spawn):
    with pytest.raises(ValueError, match="MONARCH_RDMA_MAX_CHUNK_SIZE_MB"):
        spawn(rdma_max_chunk_size_mb="lots").expose(8)


def test_listener_settings_apply_once_and_then_raise(spawn):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port, peer = taken.getsockname()[1], spawn("tcp")
        with pytest.raises(RuntimeError, match=rf"port {port}: address already in use.*rdma_port"):
            peer("configure(rdma_port=port); RDMABuffer(bytearray(1))", port=port)
        peer("with configured(rdma_port=f'{port}-{min(port + 50, 65535)}'): buffer = RDMABuffer(pattern(8))")
    buffer = peer("buffer")
    assert any(f"127.0.0.1:{port + step}".encode() in buffer.to_bytes() for step in range(1, 51))
    assert read(buffer) == pattern(8)
    with pytest.raises(ValueError, match="rdma_port can no longer take effect"):
        peer("configure(rdma_port=1)")
    peer("configure(rdma_max_chunk_size_mb=1)")


@pytest.mark.parametrize(
    ("host", "address"),
    [("eth1", "203.0.113.2"), ("198.51.100.0/24", "198.51.100.2"), ("localhost", "127.0.0.1"), ("127.0.0.2",) * 2],
)
def test_host_confines_the_owner_to_an_address_an_interface_or_a_subnet(spawn, two_hosts, host, address):
    near, far = two_hosts
    near.wire(far, "eth1", "203.0.113.1/24", "203.0.113.2/24")
    owner = spawn("tcp", wrapper=far.wrapper, rdma_host=host)
    buffer = owner.expose(8)
    assert owner("read(buffer)") == pattern(8)
    listening = [line.split()[3] for line in run(*far.wrapper, "ss", "-Hltn").stdout.splitlines()]
    assert {each.rpartition(":")[0] for each in listening} - {"[::1]"} == {address}
    for each in ("198.51.100.2", "203.0.113.2", "127.0.0.1", "127.0.0.2"):
        assert (f"{each}:".encode() in buffer.to_bytes()) == (each == address)


def test_host_that_matches_nothing_lists_what_there_is(spawn):
    with pytest.raises(ValueError, match=r"rdma_host.*lo 127\.0\.0\.1"):
        spawn(rdma_host="240.0.0.0/30").expose(8)


def test_fallback_warning_is_shown_once_and_points_at_the_caller():
    source = """import warnings, monarch_rdma
warnings.simplefilter("always")
monarch_rdma.RDMABuffer(bytearray(1))
monarch_rdma.RDMABuffer(bytearray(1))"""
    shown = run_script(source, "memory", prelude="").stderr
    assert shown.startswith("<string>:3: RDMATcpFallbackWarning")
    assert shown.count("Warning") == 1


def test_old_name_of_is_ibverbs_available_is_deprecated():
    with pytest.warns(DeprecationWarning) as caught:
        assert monarch_rdma.is_rdma_available() is monarch_rdma.is_ibverbs_available()
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("variable", "options", "cuda", "compatible"),
    [
        ("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True", True, True),
        ("PYTORCH_ALLOC_CONF", "max_split_size_mb:64, expandable_segments:True", True, True),
        ("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:False", True, False),
        ("PYTORCH_CUDA_ALLOC_CONF", "", True, False),
        ("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True", False, False),
    ],
)
def test_allocator_is_compatible_only_with_cuda_and_expandable_segments(
    monkeypatch, variable, options, cuda, compatible
):
    torch = pytest.importorskip("torch", reason="torch is not installed")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)  # without CUDA, every answer is False
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, options)
    assert monarch_rdma.pt_cuda_allocator_compatibility() is compatible


def test_debug_prints_each_route_and_its_reason():
    shown = run_script("read(RDMABuffer(bytearray(8)))", "tcp", debug_rdma=1).stderr
    assert "using tcp to reach" in shown
    assert "rdma_disable_memory_transport" in shown


@pytest.mark.parametrize("when", ["before", "after"])
def test_refused_memory_route_falls_back_and_says_why_once(spawn, when):
    buffer = spawn("memory").expose(300_000)
    done = run_script(
        f"""
        buffer = RDMABuffer.from_bytes({buffer.to_bytes()!r})
        if {when == "after"}:
            assert buffer.transport == "memory"
        from monarch_rdma._bench.seccomp import forbid_process_vm
        forbid_process_vm()
        assert read(buffer) == read(buffer) == pattern(300_000)
        buffer.write_from(pattern(300_000, 2)).get()
        assert read(buffer) == pattern(300_000, 2)
        print(buffer.transport, stats()["bytes"]["tcp"])
        """,
        "memory",
    )
    assert done.stdout == "memory 0\n"
    assert "by a relay" in done.stderr
    assert done.stderr.count("the kernel refused process_vm_readv: operation not permitted") == 1


def test_import_is_light():
    source = """import os, sys, monarch_rdma
print(len(os.listdir("/proc/self/task")), sorted({"torch", "numpy", "asyncio"} & set(sys.modules)))"""
    assert run_script(source, prelude="").stdout == "1 []\n"


@pytest.mark.parametrize("damage", ["missing", "garbage"])
def test_package_imports_without_its_native_module(tmp_path, damage):
    shutil.copytree(
        Path(monarch_rdma.__file__).parent, tmp_path / "monarch_rdma", ignore=shutil.ignore_patterns("*.so")
    )
    if damage == "garbage":
        (tmp_path / "monarch_rdma/_core.abi3.so").write_text("not a library")
    source = f"""import sys; sys.path.insert(0, {str(tmp_path)!r})
from monarch_rdma import *
configure(rdma_allow_tcp_fallback=True)
print(is_ibverbs_available(), get_rdma_backend())
for make in (RDMAAction, lambda: RDMABuffer(bytearray(1))):
    try:
        make()
    except ImportError as error:
        print(isinstance(error.__cause__, ImportError))"""
    assert run_script(source, prelude="").stdout == "False none\nTrue\nTrue\n"
