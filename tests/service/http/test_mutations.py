"""A valid body with any one value replaced gets an answer or a refusal, never a fault."""

import copy
import uuid

from hypothesis import given, settings
from hypothesis import strategies as st

from sparse8_service.example import REQUEST, STATE

EDGES = [0, 1, -1, 255, 256, 2**31, 2**63, 2**64, 10**30, 1e-45, 1e38, 1e308, "FP16", "INT32"]
json_values = st.recursive(
    st.none() | st.booleans() | st.sampled_from(EDGES) | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=4,
)


def places(node):
    for key in node if isinstance(node, dict) else range(min(len(node), 2)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@st.composite
def mutations(draw, document):
    document = copy.deepcopy(document)
    everywhere = list(places(document))
    node, key = everywhere[draw(st.integers(0, len(everywhere) - 1))]
    node[key] = draw(st.sampled_from(EDGES) | json_values)
    return document


@settings(max_examples=150)
@given(mutations(REQUEST | {"id": "a", "outputs": [{"name": "output", "parameters": {}}]}))
def test_inference(http, body):
    http.put("/v2/models/mutations", json=STATE).raise_for_status()
    assert http.post("/v2/models/mutations/infer", json=body).status_code in (200, 400)


@settings(max_examples=150)
@given(mutations(STATE))
def test_upload(http, body):
    assert http.put(f"/v2/models/{uuid.uuid4().hex}", json=body).status_code in (201, 400, 413)
