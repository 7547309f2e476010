import ast
import pickle
import re
from pathlib import Path

import pytest

import sparse8
from sparse8 import formats
from sparse8.advice import option, recorded_warnings, warn
from sparse8.errors import blaming
from tests.formats.samples import CHAIN, FIXTURES

STORED = formats.write(CHAIN, "safetensors")
STATE_DICT = FIXTURES / "samples/pytorch/fbgemm_state_dict.pt"


def test_an_error_carries_its_fields_through_a_pickle():
    with pytest.raises(sparse8.Sparse8Error) as caught, blaming("'a.bin'"):
        formats.read(STORED, "safetensors", ["\x02max_layers\x02"])
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.field == "layers"
    assert str(error).startswith(r"'a.bin': layers is '\x02max_layers\x02', which the file lacks")
    assert 'with layers=["NAME", ...],' in str(error)
    fields = [part for part in error.details["parts"] if isinstance(part, dict)]
    assert fields == [{"field": "layers"}, {"field": "layers", "value": "NAME"}]


def test_no_flag_is_named_in_the_library():
    for path in Path(sparse8.__file__).parent.rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text("utf-8")))
        texts = [node.value for node in nodes if isinstance(node, ast.Constant)]
        assert not [x for x in texts if isinstance(x, str) and re.search(r"--[a-z]{2}", x)], path


def test_recorded_warnings_are_also_raised_unless_quiet():
    with pytest.warns(sparse8.Sparse8Warning) as heard, recorded_warnings() as texts:
        for _ in range(2):
            warn(f"lower {option('max_error')}")
        with recorded_warnings(quiet=True) as inner:
            warn("unheard")
    assert texts == [str(each.message) for each in heard] == ["lower max_error"]
    assert inner == ["unheard"]


def test_load_warns_at_the_callers_line_with_the_chain():
    with pytest.warns(sparse8.Sparse8Warning, match=r"exactly: input -> '.*' -> output") as heard:
        sparse8.load(STATE_DICT)
    assert [warning.filename for warning in heard] == [__file__]


@pytest.mark.parametrize("name", ["last.ckpt", "model_best.pth.tar", "A.PT"])
def test_pytorch_has_several_extensions(name):
    assert formats.format_of(name) == "pytorch"
