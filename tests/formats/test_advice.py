import pytest

import sparse8
from sparse8 import formats
from tests.formats.samples import CHAIN, FIXTURES

STORED = formats.write(CHAIN, "safetensors")
STATE_DICT = FIXTURES / "samples/pytorch/fbgemm_state_dict.pt"


@pytest.mark.parametrize(
    ("caller", "spelling"),
    [("python", 'layers=["NAME", ...]'), ("http", "layer=NAME"), ("command", "--layer NAME")],
)
def test_advice_is_spelled_for_its_caller(caller, spelling):
    with formats.advising(caller), pytest.raises(sparse8.Sparse8Error) as caught:
        formats.read(STORED, "safetensors", ["absent"])
    assert f"with {spelling}," in str(caught.value)


def test_load_warns_at_the_callers_line_with_the_chain():
    with pytest.warns(sparse8.Sparse8Warning, match=r"run as: input -> '.*' -> output") as heard:
        sparse8.load(STATE_DICT)
    assert [warning.filename for warning in heard] == [__file__]


@pytest.mark.filterwarnings("error")
def test_other_callers_get_the_text_and_a_stated_activation_settles_it():
    contents = formats.scan(STATE_DICT.read_bytes(), "pytorch")
    (name,) = contents.entries
    with formats.advising("command") as heard:
        contents.pick(None, formats.DEFAULT_LIMITS)
    assert ["--layer NAME:ACTIVATION" in text for text in heard] == [True]
    sparse8.load(STATE_DICT, [f"{name}:none"])


@pytest.mark.parametrize("name", ["last.ckpt", "model_best.pth.tar", "A.PT"])
def test_pytorch_has_several_extensions(name):
    assert formats.format_of(name) == "pytorch"
