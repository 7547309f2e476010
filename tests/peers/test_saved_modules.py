"""Modules that each release saved with `torch.save` still open and give their answers."""

import numpy as np
import pytest
import torch

from tests.release import test_version_3
from tests.release.test_version_2 import ARRAYS, FOLDER


def assert_answers_as(name, module):
    found = module(torch.from_numpy(ARRAYS[f"{name}.input"]))
    np.testing.assert_array_equal(found.numpy(), ARRAYS[f"{name}.output"])


@pytest.mark.parametrize("name", ["compressed", "converted"])
def test_a_whole_module(name):
    assert_answers_as(name, torch.load(FOLDER / f"{name}.pt", weights_only=False))


def test_a_module_with_a_card():
    module = torch.load(test_version_3.FOLDER / "compressed.pt", weights_only=False)
    x, y = (test_version_3.ARRAYS[f"compressed.{side}"] for side in ("input", "output"))
    np.testing.assert_array_equal(module(torch.from_numpy(x)).numpy(), y)


def test_a_state_dict():
    module = torch.load(FOLDER / "compressed.pt", weights_only=False)
    module[0].gain.zero_()
    module[2].layer = module[0].layer
    module.load_state_dict(torch.load(FOLDER / "compressed_state_dict.pt"))
    assert_answers_as("compressed", module)
