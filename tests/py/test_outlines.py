"""The text in which an owner sends its containers and plain values. See docs/formats.md."""

import base64
import json
import random
import sys
from collections import Counter

import pytest

from monarch_rdma import StateDictBuffer, TensorBuffer, _runtime
from states import picture

pytestmark = pytest.mark.host_only
np = pytest.importorskip("numpy", reason="numpy is not installed")

STATE = {
    "w": np.ones(2),
    1: [None, True, -2, 0.5, "é", b"\0\xff", (), float("-inf"), 1j, np.int16(258)],
    (2, "a"): Counter({3: 1}),
}
# This text never changes.
GOLDEN = (
    '["dict",[["w",["tensor"]],[1,["list",[null,true,-2,0.5,"\\u00e9",["bytes","AP8="],["tuple",[]],["float","-inf"],'
    '["complex",0.0,1.0],["numpy","int16","AgE="]]]],[["tuple",[2,"a"]],["Counter",[[3,1]]]]]]'
)


def read_with(text):
    """Reads from an owner that has one tensor, "w", and sends any text as its outline."""
    core, tensor = _runtime.core or _runtime.start(), TensorBuffer(np.ones(2))
    entries = [{"key": "w", "handle": base64.b64encode(tensor.to_bytes()).decode()}]
    _, handle = core.ExposeModel(entries, text, 0, False, False)
    with StateDictBuffer.from_bytes(base64.b64decode(handle)) as weights:
        return weights.read().get()[1]


def beside_the_tensor(value, key='"x"'):
    return f'["dict",[["w",["tensor"]],[{key},{value}]]]'


def test_golden_outline_is_written_and_read():
    with StateDictBuffer(STATE) as weights:
        assert GOLDEN.encode() in weights.to_bytes()
    assert picture(read_with(GOLDEN)) == picture(STATE)


def test_flat_dict_of_tensors_has_no_outline():
    with StateDictBuffer({"w": np.ones(2)}) as weights:
        assert b'["tensor"]' not in weights.to_bytes()


PICKLED = base64.b64encode(b"cthis\ns\n.").decode()  # which would import a module that nothing else does
MALFORMED = [
    "{",
    "5",
    '["list",[["tensor"]]]',
    "[" * 100_000,
    *map(
        beside_the_tensor,
        [
            "{}",
            "[]",
            '["tensor"]',
            '["dict",["ab"]]',
            '["dict",[[1]]]',
            '["list",5]',
            '["list",[' * 70 + "]]" * 70,
            '["bytes","A"]',
            '["float","x"]',
            '["complex","1",0]',
            f'["complex",{10**400},0]',
            "9" * 2000,
            "9" * 100_000,
            '["numpy","int16","AA=="]',
            '["numpy","int8",""]',
            '["numpy","object","AAAAAAAAAAA="]',
            '["numpy","this","AA=="]',
            '["numpy","__loader__","AA=="]',
            """["numpy","{__import__('this')}","AA=="]""",
            f'["pickle","{PICKLED}"]',
            '["this.s",[]]',
            '["wrapper","this.s",["dict",[]]]',
            '["wrapper","kind",["list",[]]]',
        ],
    ),
    *(beside_the_tensor("0", key) for key in ['["tensor"]', '["list",[]]', '"\\ud800"', json.dumps("k" * 5000)]),
]


@pytest.mark.parametrize("text", MALFORMED, ids=lambda text: text.removeprefix('["dict",[["w",["tensor"]],')[:40])
def test_malformed_outline_is_a_value_error_and_runs_nothing(text):
    with pytest.raises(ValueError):
        read_with(text)
    assert "this" not in sys.modules


def test_pickle_among_the_values_stays_bytes():
    assert read_with(beside_the_tensor(f'["bytes","{PICKLED}"]'))["x"] == base64.b64decode(PICKLED)
    assert "this" not in sys.modules


def test_damaged_outline_gives_a_tree_or_a_value_error():
    rng, outcomes = random.Random(0), Counter()

    def damage(node):
        if isinstance(node, list) and node and rng.random() < 0.85:
            at = rng.randrange(len(node))
            return [*node[:at], damage(node[at]), *node[at + 1 :]]
        return rng.choice(
            [None, 7, "dict", "list", "numpy", "complex", "wrapper", [], {}, ["tensor"], [node], [node, 0]]
        )

    for _ in range(400):
        tree = json.loads(GOLDEN)
        tree[1] = damage(tree[1])
        try:
            outcomes[type(read_with(json.dumps(tree)))] += 1
        except ValueError:
            outcomes[ValueError] += 1
    assert outcomes.keys() == {dict, ValueError}
