"""torch hears of what a transfer writes, and is left sound by a resize that is refused."""

import mmap

import pytest

from monarch_rdma import RDMAAction, RDMABuffer, RDMAError, StateDictBuffer, TensorBuffer
from support import pattern, read, run_script
from test_torch import REFUSED

pytestmark = pytest.mark.host_only
torch = pytest.importorskip("torch", reason="torch is not installed")

OWNED = """
import numpy as np
from types import SimpleNamespace
ones = np.ones(4, "f4")
SimpleNamespace(
    buffer=RDMABuffer(ones), shared=RDMABuffer(shared_bytes(16)), large=RDMABuffer(bytearray(1 << 20)),
    tensor=TensorBuffer(ones), model=StateDictBuffer({"w": ones}), word=RDMABuffer(np.zeros(1, "i8")),
)
"""

WRITERS = {
    "read_into": lambda o, t: lambda: o.buffer.read_into(t[:4]),
    "from shared memory": lambda o, t: lambda: o.shared.read_into(t[:4]),
    "large": lambda o, t: lambda: o.large.read_into(t),
    "action": lambda o, t: RDMAAction().read_remote(t[:4], o.buffer).submit,
    "action of two": lambda o, t: RDMAAction().read_remote(bytearray(16), o.buffer).read_remote(t, o.large).submit,
    "tensor": lambda o, t: lambda: o.tensor.read_into(t[:8:2]),
    "index list": lambda o, t: RDMAAction().read_remote(t[:2], o.tensor, src_index=[3, 0]).submit,
    "fetch_add": lambda o, t: RDMAAction().fetch_add(o.word, t[:2], 1).submit,
    "shared compare_and_swap": lambda o, t: RDMAAction().compare_and_swap(o.shared, t[:2], 0, 0).submit,
    "model": lambda o, t: lambda: o.model.read_into({"w": t[:4]}),
}


def test_whatever_writes_into_a_tensor_makes_autograd_refuse_its_old_value(owner):
    owned = owner(OWNED)
    for name, prepare in WRITERS.items():
        weight = torch.nn.Parameter(torch.ones(1 << 18))
        write = prepare(owned, weight.detach())
        for _ in range(3):  # later ones find a connection and a plan, and take shorter ways
            loss = (weight * torch.ones(1, requires_grad=True)).sum()
            write().get()
            with pytest.raises(RuntimeError, match="inplace operation"):
                loss.backward()
                pytest.fail(name)


def test_tensor_that_is_only_read_or_passed_over_keeps_its_version(owner):
    owned, source, other = owner(OWNED), torch.ones(4), torch.ones(4)
    for _ in range(2):
        owned.buffer.write_from(source).get()
        owned.tensor.write_from(source).get()
        owned.model.write_from({"w": source}).get()
        RDMAAction().write_remote(owned.buffer, source).submit().get()
        owned.model.read_into({"w": other, "unknown": source}, strict=False).get()
    assert (source._version, other._version > 0) == (0, True)


def test_inference_tensor_has_no_counter_and_is_filled(owner):
    owned = owner(OWNED)
    for name, prepare in WRITERS.items():
        with torch.inference_mode():
            tensor = torch.full((1 << 18,), 7.0)
        for _ in range(2):
            prepare(owned, tensor)().get()
        assert tensor[0] != 7, name


GROWERS = {
    "resize_": lambda t: t.resize_(1 << 22),
    "to another rank": lambda t: t.resize_(1 << 11, 1 << 11),
    "resize_as_": lambda t: t.resize_as_(torch.empty(1 << 22)),
    "out=": lambda t: torch.add(torch.ones(1 << 22), 1, out=t),
    "cat": lambda t: torch.cat([torch.ones(1 << 21)] * 2, out=t),
}
EXPOSED = {
    "itself": (lambda: torch.arange(12.0), RDMABuffer),
    "flattened": (lambda: torch.arange(12.0).reshape(3, 4).clone(), lambda t: RDMABuffer(t.view(-1))),
    "transposed": (lambda: torch.arange(12.0).reshape(3, 4).T, TensorBuffer),
    "in a state dict": (lambda: torch.arange(12.0).reshape(3, 4), lambda t: StateDictBuffer({"w": t})),
}


@pytest.mark.filterwarnings("ignore:An output with one or more")
@pytest.mark.parametrize("grow", GROWERS)
def test_refused_resize_names_us_and_leaves_the_tensor_as_it_was(grow):
    for name, (make, expose) in EXPOSED.items():
        tensor = make()
        with expose(tensor):
            with pytest.raises(RuntimeError, match="monarch_rdma is using"):
                GROWERS[grow](tensor)
            assert (tensor.shape, tensor.stride()) == (make().shape, make().stride()), name
            assert torch.equal(tensor, make()), name
        assert GROWERS[grow](tensor).fill_(1).sum() == 1 << 22, name


def test_refused_resize_of_another_view_or_in_flight_leaves_it_within_its_memory(spawn):
    base, peer = torch.zeros(100, dtype=torch.uint8), spawn()
    buffer, view = peer.expose(100), base[40:50]
    peer.freeze()
    reading = buffer.read_into(base)
    for tensor, size in ((view, 60), (base, 100)):
        with pytest.raises(RuntimeError, match="monarch_rdma is using"):
            tensor.resize_(1 << 24)
        assert tensor.shape == (size,)
    peer.resume()
    reading.get()
    assert bytes(base.tolist()) == pattern(100)


@pytest.mark.filterwarnings("ignore")
def test_quick_paths_refuse_every_tensor_that_the_full_checks_do(owner):
    buffer = owner.expose(1)
    for _ in range(2):
        buffer.read_into(torch.zeros(4)).get()  # from here on, the native code takes tensors
    for name, (make, message) in REFUSED.items():
        for call in (buffer.read_into, lambda t: RDMAAction().read_remote(t, buffer)):
            with pytest.raises(ValueError, match="too small" if name == "empty" else message):
                call(make())
                pytest.fail(name)


def test_quick_path_into_a_read_only_or_truncated_mapping_is_an_error_whoever_handles_faults(spawn, tmp_path):
    shared = spawn("memory")("RDMABuffer(shared_bytes(8))")
    (tmp_path / "file").write_bytes(bytes(mmap.PAGESIZE))
    done = run_script(
        f"""
        import torch
        warnings.simplefilter("ignore")
        shared, path = RDMABuffer.from_bytes({shared.to_bytes()!r}), {str(tmp_path / "file")!r}
        for _ in range(3):
            shared.read_into(torch.zeros(2)).get()
        for number in (signal.SIGSEGV, signal.SIGBUS):
            signal.signal(number, signal.SIG_DFL)
        with open(path, "r+b") as file:
            mappings = [mmap.mmap(file.fileno(), 0, access=a) for a in (mmap.ACCESS_READ, mmap.ACCESS_WRITE)]
        for mapping in mappings:
            print(type(shared.read_into(torch.frombuffer(mapping, dtype=torch.uint8)).exception()).__name__)
            os.truncate(path, 0)
        """,
        "memory",
    )
    assert done.stdout.split() == [RDMAError.__name__] * 2


def test_quick_path_follows_a_tensor_whose_data_was_replaced(owner):
    buffer, tensor = owner.expose(8), torch.zeros(8, dtype=torch.uint8)
    for _ in range(3):
        earlier, tensor.data = tensor.data.zero_(), torch.zeros(16, dtype=torch.uint8)[8:]
        buffer.read_into(tensor).get()
        assert (bytes(tensor.tolist()), earlier.any()) == (read(buffer), False)


def test_torch_that_the_native_code_does_not_know_has_the_same_checks(route, owner):
    done = run_script(
        f"""
        import pytest, torch
        torch.Tensor.__dlpack_c_exchange_api__ = None  # as in an older torch
        buffer, local = RDMABuffer.from_bytes({owner.expose(8).to_bytes()!r}), torch.zeros(8, dtype=torch.uint8)
        weights = StateDictBuffer({{"w": torch.tensor(list(pattern(8)), dtype=torch.uint8)}})
        action = RDMAAction().read_remote(local, buffer)
        for start in (lambda: buffer.read_into(local), action.submit, lambda: weights.read_into({{"w": local}})) * 3:
            before = local.zero_()._version
            start().get()
            assert bytes(local.tolist()) == pattern(8) and local._version > before
        local.untyped_storage().resize_(4)
        with pytest.raises(ValueError, match="without storage"):
            buffer.read_into(local)
        print(monarch_rdma._hot.locate_flat(torch.zeros(1)))
        """,
        route,
    )
    assert done.stdout == "None\n"
