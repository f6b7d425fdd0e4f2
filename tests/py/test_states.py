"""States of numpy arrays, containers, plain values and simple objects."""

import enum
import pickle
import types
from collections import Counter, OrderedDict, defaultdict, namedtuple  # noqa: F401 (NESTED uses it)

import pytest

from monarch_rdma import BufferDroppedError, StateDictBuffer, TensorBuffer, stats
from states import one_route, picture, problems

np = pytest.importorskip("numpy", reason="numpy is not installed")


class Box:
    """An object that keeps whatever it is given."""

    def __init__(self, **state):
        self.__dict__ = state

    def state_dict(self):
        return dict(self.__dict__)

    def load_state_dict(self, state):
        self.__dict__ = state


@pytest.fixture
def owner(owner):
    owner("import numpy as np; from collections import Counter; from states import *; from test_states import Box")
    return owner


NESTED = """{
    "arrays": [np.arange(6.0).reshape(2, 3).T, (np.array(7), "label"), np.zeros((0, 2), "u1")],
    3: {None: np.ones(2, bool), (1, "a"): b"\\xff\\0", 2.5: -0.0, True: 2**200, b"k": 1 - 2j},
    "odd": [float("nan"), float("-inf"), np.float32(0.1), np.int8(-3), "\\u2603\\0", [], {}, (), {4: [None]}],
    "milestones": Counter({30: 1, 80: 2}),
    "empty": {},
}"""


def test_read_gives_the_same_tree_with_its_types(owner):
    weights = owner(f"StateDictBuffer({NESTED}, version=4)")
    assert list(weights) == ["arrays.0", "arrays.1.0", "arrays.2", "3.None"]
    for handle in (weights, StateDictBuffer.from_bytes(weights.to_bytes())):
        version, tree = handle.read().get()
        assert (version, picture(tree)) == (4, picture(eval(NESTED)))
        tree["odd"].clear()  # which the next read must not notice


def test_object_is_followed_as_its_arrays_move_grow_and_go(owner):
    before = owner("stats()['buffers']")
    weights = owner("box = Box(a=np.ones(3), b=np.ones(2), step=0); weights = StateDictBuffer({'box': box}); weights")
    ours, moved, kept = Box(), weights["box.a"], weights["box.b"]
    for version, change in enumerate(["box.a = box.a + 1", "box.c = [np.arange(90_000)]", "box.c = box.step = 5"], 1):
        owner(f"with weights.updating(): {change}")
        assert weights.read_into({"box": ours}).get() == version
        assert picture(ours) == owner("picture(box)")
    assert isinstance(moved.read().exception(), BufferDroppedError)
    assert kept.read().get().tolist() == [1, 1]
    ours.a[:] = 9
    assert (weights.write_from({"box": ours}).get(), owner("box.a.tolist()")) == (4, [9, 9, 9])
    assert owner("stats()['buffers']") == before + 3  # two arrays and the versions
    weights.drop().get()
    assert owner("stats()['buffers']") == before


@one_route
@pytest.mark.parametrize("change", ["box.a, box.b = box.b, box.a", "box.b = box.c = box.a", "box.b = box.b + 1"])
def test_tensor_whose_key_has_left_its_memory_is_dropped(owner, change):
    owner("box = Box(a=np.zeros(2), b=np.ones(2)); box.c = box.b")
    weights = owner("weights = StateDictBuffer(box); weights")
    owner(f"with weights.updating(): {change}")
    assert isinstance(weights["b"].read().exception(), BufferDroppedError)
    assert picture(weights.read().get()[1]) == owner("picture(box)")


@one_route
def test_plain_values_are_stored_with_their_types(owner):
    weights = owner("StateDictBuffer({'a': 1.0, 'b': True, 'c': -0.0, 'log': [1, 2], 'pair': (np.ones(1), 'new')})")
    log, array, pair = [], np.zeros(1), namedtuple("Pair", "array name")
    ours = {"a": 1, "b": 1, "c": 0.0, "log": log, "pair": pair(array, "old")}
    weights.read_into(ours).get()
    assert repr(ours) == repr({"a": 1.0, "b": True, "c": -0.0, "log": [1, 2], "pair": pair(np.ones(1), "new")})
    assert ours["log"] is log and ours["pair"].array is array


@one_route
def test_value_with_nowhere_to_go_is_refused_before_a_byte_moves(owner):
    weights, array, log = owner("StateDictBuffer((np.ones(2), 5, [1]))"), np.zeros(2), []
    for ours in ((array, 4, log), types.MappingProxyType({0: array, 1: 4, 2: log})):
        assert list(problems(weights.read_into, ours)) == ["1"]
    assert not array.any() and not log
    weights.read_into((array, 5, log)).get()
    assert array.all() and log == [1]


@one_route
def test_object_gets_its_keys_however_the_owner_has_nested_them(owner):
    weights = owner("StateDictBuffer({'x': {'a': np.ones(1)}, 'x.b': 2, 'x.mine': 3, 'x.y': Box(c=4), 'z.d': 5})")
    ours = {"x": Box(), "x.mine": 0, "x.y": Box(), "z": Box()}
    weights.read_into(ours, strict=False).get()
    assert picture(ours) == picture({"x": {"a": np.ones(1), "b": 2}, "x.mine": 3, "x.y": {"c": 4}, "z": {"d": 5}})


@one_route
def test_object_within_an_objects_state_stays_an_object(owner):
    inner = Box(step=0)
    ours = Box(after=inner)
    owner("StateDictBuffer(Box(after=Box(step=7, w=np.ones(2))))").read_into(ours).get()
    assert ours.after is inner and picture(inner) == picture({"step": 7, "w": np.ones(2)})


@pytest.mark.host_only
def test_containers_keep_the_types_that_they_have_here():
    def state(n):
        pair = namedtuple("Pair", "a b")(n, n)
        return {"box": Box(counts=defaultdict(int, a=n), recent=[OrderedDict(b=n)], pair=pair), "pair": pair}

    theirs, ours = state(1), state(0)
    with StateDictBuffer(theirs) as weights:
        weights.read_into(ours).get()
    assert repr((vars(ours["box"]), ours["pair"])) == repr((vars(theirs["box"]), theirs["pair"]))


class Exporter:
    """Another library's array."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.mark.host_only
def test_dlpack_exporters_are_sources_and_destinations():
    theirs, ours = np.arange(6).reshape(2, 3), np.zeros((3, 2), int)
    with StateDictBuffer({"w": Exporter(theirs.T)}) as weights:
        weights.read_into({"w": Exporter(ours)}).get()
        assert "DLPack" in problems(weights.read_into, {"w": Exporter(np.zeros(1, "M8[s]"))})["w"]
    assert picture(ours) == picture(theirs.T)


def test_mapping_whose_items_are_its_attributes_is_no_object():
    class Attributes(dict):
        __getattr__ = dict.__getitem__

    ours = Attributes(w=np.zeros(2))
    with StateDictBuffer(Attributes(w=np.ones(2))) as weights:
        weights.read_into(ours).get()
    assert ours.w.all()


@pytest.mark.host_only
@pytest.mark.parametrize(
    "state",
    [
        {"a.b": np.ones(1), "a": {"b": np.ones(1)}},
        {"a.b": 1, "a": {"b": np.ones(1)}},
        {"a.b": 1, "a": Box(b=2)},
        {"a": {1: np.ones(1), "1": np.ones(1)}},
    ],
)
def test_two_paths_to_one_key_are_refused_on_both_sides(state):
    ((key, problem),) = problems(StateDictBuffer, state).items()
    assert key in ("a.b", "a.1") and "two paths" in problem
    with StateDictBuffer({key: np.ones(1)}) as weights:
        assert key in problems(weights.write_from, state)
        assert key in problems(weights.read_into, state)


@pytest.mark.host_only
def test_what_is_not_a_state_is_refused_by_key():
    before, color = stats()["buffers"], enum.Enum("Color", "RED", type=int).RED
    state = {
        "good": np.ones(1),
        "set": [{1}],
        "function": len,
        "huge": 1 << 5000,
        "objects": np.array([None]),
        "masked": np.ma.array([1, 2], mask=[0, 1]),
        "keys": {color: np.ones(1), frozenset(): 1, "\ud800": 1},
    }
    keys = {"set.0", "function", "huge", "objects", "masked", "keys.frozenset()", r"keys.'\ud800'"}
    with pytest.raises(ValueError, match=r"keys\.<Color"):
        StateDictBuffer(state)
    del state["keys"][color]
    assert problems(StateDictBuffer, state).keys() == keys
    assert stats()["buffers"] == before


def nested(depth, state):
    for _ in range(depth):
        state = {"n": state}
    return state


def cyclic(container, put):
    put(container, container)
    return container


PAST_THE_LIMITS = {
    "nested 64 deep": [
        lambda: nested(65, np.ones(1)),
        lambda: [nested(64, 0)],
        lambda: cyclic([], lambda a, b: a.extend([b, b])),
        lambda: cyclic({}, lambda a, b: a.update(again=b)),
        lambda: cyclic(Box(), lambda a, b: setattr(a, "again", b)),
    ],
    "4194304 items": [lambda: [0] * (1 << 22 | 1), lambda: {"a": [np.ones(1)] * (1 << 22)}],
    "4096 bytes": [lambda: {"k" * 4097: 0}, lambda: {"k" * 4000: {"é" * 90: np.ones(1)}}],
    "64 MiB": [lambda: {"text": ["x" * (1 << 20)] * 100_000}, lambda: {"w": np.ones(1), "bytes": bytes(49 << 20)}],
}


@pytest.mark.host_only
@pytest.mark.parametrize(("limit", "make"), [(k, make) for k, makers in PAST_THE_LIMITS.items() for make in makers])
def test_state_past_a_limit_is_refused(limit, make):
    before = stats()["buffers"]
    with pytest.raises(ValueError, match=limit):
        StateDictBuffer(make())
    assert stats()["buffers"] == before


@pytest.mark.host_only
def test_state_at_the_limits_is_read_back():
    state = {"k" * 4096: np.ones(1), "tensor": nested(63, np.ones(1)), "plain": [nested(62, 2**4096 - 1)]}
    with StateDictBuffer(state) as weights:
        assert picture(weights.read().get()[1]) == picture(state)


@pytest.mark.host_only
@pytest.mark.parametrize("bad", [{1}, {"k" * 4000: {"é" * 90: np.ones(1)}}, bytes(49 << 20)], ids=type)
def test_update_that_leaves_a_bad_state_fails_and_the_next_recovers(bad):
    before, box = stats()["buffers"], Box(w=np.zeros(2))
    with StateDictBuffer(box) as weights:
        with pytest.raises(ValueError), weights.updating():
            box.w, box.bad = np.ones(2), bad
        assert isinstance(weights.read(timeout=0.05).exception(), TimeoutError)
        with weights.updating():
            del box.bad
        assert picture(weights.read().get()[1]) == picture({"w": np.ones(2)})
        assert stats()["buffers"] == before + 2
    assert stats()["buffers"] == before


@pytest.mark.host_only
def test_state_given_to_updating_is_checked_and_then_followed():
    box, other, array = Box(w=np.zeros(1)), Box(), np.zeros(1)
    state = {"box": box, "other": other, "array": array, "step": 0}
    with StateDictBuffer(state) as weights:
        with weights.updating(state | {"step": 1}):
            box.w = np.ones(1)
        assert picture(weights.read().get()[1]) == picture(state | {"step": 1})
        for given, key in [
            (state | {"array": np.zeros(1)}, "array"),
            (state | {"more": array}, "more"),
            ({"box": box, "other": other}, "array"),
            ({"box": box, "array": array}, "other"),
            ({"box": {"w": np.ones(1)}, "array": array}, "box.w"),
        ]:
            assert list(problems(weights.updating(given).__enter__)) == [key]
        assert weights.version == 1


@pytest.mark.host_only
def test_object_given_to_updating_is_checked_against_the_dict_that_was_exposed():
    box = Box(w=np.zeros(1))
    with StateDictBuffer(box.state_dict()) as weights:
        with weights.updating(box):
            box.w += 1
        with pytest.raises(ValueError, match="w: is no longer"), weights.updating(box):
            box.w = box.w + 1


@one_route
def test_write_is_refused_for_a_plain_value_that_differs(owner):
    weights = owner("box = Box(w=np.zeros(2), step=1); weights = StateDictBuffer(box); weights")
    owner("with weights.updating(): box.step = 2")
    assert list(problems(weights.write_from, Box(w=np.ones(2), step=1))) == ["step"]
    assert not owner("box.w.any()")
    assert weights.write_from(Box(w=np.ones(2), step=2)).get() == 2


@one_route
def test_write_is_refused_for_a_copy_that_the_owner_has_begun_to_make(owner):
    weights = owner("box = Box(w=np.zeros(2)); weights = StateDictBuffer(box); weights")
    owner("with weights.updating(): box.state_dict = lambda: {'w': box.w.copy()}")
    with pytest.raises(ValueError, match="w: cannot write"):
        weights.write_from({"w": np.ones(2)}).get()
    assert weights.read().get()[0] == 1


DTYPES = [
    "?",
    ">i4",
    ">c16",
    "g",
    "M8[ns]",
    ">m8[3D]",
    "S5",
    "U3",
    "V7",
    [("é", ">f4", (2,)), ("b", [("c", "M8[s]"), ("d", "S2")])],
    np.dtype("u1,f8", align=True),
    np.dtype("i4,f8")[["f1", "f0"]],
]


def test_arrays_of_any_fixed_size_dtype(owner):
    rng, dtypes = np.random.default_rng(0), list(map(np.dtype, DTYPES))
    raw = [rng.integers(0, 2 if dtype.kind == "b" else 256, (4, 6 * dtype.itemsize), "u1") for dtype in dtypes]
    weights = owner("StateDictBuffer([r.view(d)[::-1, ::2] for r, d in zip(raw, dtypes)])", raw=raw, dtypes=dtypes)
    ours = [np.zeros((3, 4), dtype).T for dtype in dtypes]
    pickle.loads(pickle.dumps(weights)).read_into(ours).get()
    for arrays in (ours, weights.read().get()[1]):
        for array, data, dtype in zip(arrays, raw, dtypes, strict=True):
            void = f"V{dtype.itemsize}"
            assert (array.dtype, array.view(void).tobytes()) == (dtype, data.view(void)[::-1, ::2].tobytes())
    lookalikes = ["u1", "<i4", "<c16", "c16", "M8[us]", ">m8[D]", "V5", "S12", "S7", "V18", "f8,f8", "f8,i4"]
    assert len(problems(weights.read_into, [np.zeros((4, 3), dtype) for dtype in lookalikes])) == len(dtypes)


@pytest.mark.host_only
@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int4"])
def test_arrays_of_ml_dtypes(name):
    array = np.arange(6).astype(getattr(pytest.importorskip("ml_dtypes", reason="ml_dtypes is not installed"), name))
    state = [array, array.view([("field", array.dtype, (2,))])]
    with TensorBuffer(array) as remote, StateDictBuffer(state) as weights:
        assert (picture(remote.read().get()), picture(weights.read().get()[1])) == (picture(array), picture(state))


@pytest.mark.host_only
def test_fields_that_a_view_leaves_out_are_never_written():
    theirs, ours = np.ones(3, "i4,i4,i4"), np.zeros(3, "i4,i4,i4")
    with StateDictBuffer({"some": theirs[["f0", "f2"]]}) as weights:
        assert list(problems(weights.read_into, {"some": ours[["f0", "f2"]]})) == ["some"]
        with pytest.raises(ValueError, match="read-only"):
            weights.write_from({"some": ours[["f0", "f2"]]})
        assert weights.read().get()[1]["some"].tolist() == [(1, 1)] * 3


@one_route
@pytest.mark.parametrize(("dtype", "converted"), [("f2", {"a", "b.0", "tied"}), ({"b.0": "f2"}, {"b.0"})])
def test_dtype_converts_all_floats_or_those_named(owner, dtype, converted):
    owner("box = Box(a=np.ones(3), b=[np.ones(3, 'f4')], count=np.arange(3)); box.tied = box.a")
    weights = owner("weights = StateDictBuffer(box, dtype=dtype); weights", dtype=dtype)
    assert {key for key, remote in weights.items() if remote.dtype == "f2"} == converted
    owner("with weights.updating(): box.b[0] = box.b[0] / 3; box.a += 1")
    tree = weights.read().get()[1]
    assert picture(tree["b"][0]) == picture(weights["b.0"].read().get()) == picture(np.full(3, 1 / 3, "f2"))
    assert (tree["tied"].tolist(), tree["count"].tolist()) == ([2, 2, 2], [0, 1, 2])
    with pytest.raises(ValueError, match="converted copy"):
        weights.write_from(tree)


@pytest.mark.host_only
def test_dtype_that_cannot_be_applied_is_refused_by_key():
    state = {"int": np.arange(2), "a": np.ones(2), "b": np.ones(2), "good": np.ones(2), "step": 1.0}
    dtype = {"int": "f2", "a": "i4", "b": "no dtype", "good": "f2", "step": "f2", "misspelt": "f2"}
    assert problems(StateDictBuffer, state, dtype=dtype).keys() == dtype.keys() - {"good"}
