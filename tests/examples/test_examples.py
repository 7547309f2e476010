import json
import re
import shutil

import pytest

from tests.examples.running import run_example


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_curl(server):
    uploaded, answer = map(json.loads, run_example("curl.sh", server))
    assert uploaded["name"] == "curl-example"
    assert answer["outputs"][0]["data"] == [16, -35]


def test_the_served_digits_classifier_is_within_one_and_a_half_points(server):
    lines = run_example("digits.py", server)
    in_float, in_library, served = (float(re.search(r"([\d.]+)%", x)[1]) for x in lines[-3:])
    assert "80.0% sparse" in lines[0]
    assert in_float > 95
    assert served == in_library >= in_float - 1.5


def test_the_tabular_classifier_is_within_one_and_a_half_points(server):
    line = run_example("tabular_mlp.py", server)[-1]
    in_float, compressed = map(float, re.findall(r"([\d.]+)%", line))
    assert compressed >= in_float - 1.5 > 90
