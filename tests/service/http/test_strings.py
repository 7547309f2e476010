"""BYTES tensors, and the parameters that go with them, on both transports."""

import json
from pathlib import Path

import numpy as np
import pytest

from sparse8 import TextModel, formats
from sparse8.errors import LimitError, TensorError
from sparse8_service.core.inference.classification import raw_bytes
from sparse8_service.http.protocol import strings
from tests.service.calls import assert_refused, marked, output_of, upload
from tests.service.grpc.calls import dial, parameters_of
from tests.text.models import text_state

SECRET = "my diagnosis"


def test_raw_strings_come_back_whole_or_are_refused():
    raw = raw_bytes(np.array(["", "a\0", "bc"], object))
    assert strings.from_raw(raw, "text", [3, 1]).tolist() == [[b""], [b"a\0"], [b"bc"]]
    for damaged, shape in (raw[:-1], [3]), (raw[:6], [2]), (raw, [2]), (raw, [4]):
        with pytest.raises(TensorError, match="after its length"):
            strings.from_raw(damaged, "text", shape)
    with pytest.raises(LimitError):
        strings.from_raw(raw, "text", [2**31])


@pytest.mark.parametrize(
    "inputs",
    [
        SECRET,
        [SECRET],
        [{"name": "text", "datatype": "BYTES", "shape": [1], "data": SECRET}],
        [{"name": "text", "datatype": "BYTES", "shape": [1, 2], "data": [[SECRET]]}],
        [{"name": "text", "datatype": "FP32", "shape": [1], "data": [SECRET]}],
    ],
)
def test_a_misplaced_text_stays_out_of_the_log(server, http, name, inputs):
    upload(http, name, marked(1))
    refused = http.post(f"/v2/models/{name}/infer", content=json.dumps({"inputs": inputs}))
    assert_refused(refused, 400, "invalid_tensor")
    assert SECRET not in refused.text + server.output()


def test_texts_take_a_prompt_and_say_how_many_were_cut(server, http, name):
    (folder := Path(server.store, "models", name)).mkdir()
    state = text_state("embed", prompts={"query": "query: "})
    formats.write_file(state, folder / "1.safetensors")
    texts, model = ["a good film", "very " * 50], TextModel(state)
    tensor = {"name": "text", "datatype": "BYTES", "shape": [2]}

    def over_http(**parameters):
        body = {"inputs": [tensor | {"data": texts}], "parameters": parameters}
        return http.post(f"/v2/models/{name}/infer", json=body)

    answer = over_http(prompt_name="query")
    assert answer.headers["x-truncated-texts"] == "1"
    np.testing.assert_allclose(
        output_of(answer), model.embed(texts, "query", normalize=False), 1e-5
    )
    assert over_http(truncate=False).status_code == 400
    with dial(server) as rpc:
        typed = tensor | {"contents": {"bytes_contents": [text.encode() for text in texts]}}
        parameters = parameters_of(prompt_name="query")
        response = rpc.ModelInfer(model_name=name, inputs=[typed], parameters=parameters)
    assert response.parameters["truncated_texts"].int64_param == 1
    assert response.raw_output_contents[0] == output_of(answer).tobytes()
    assert http.delete(f"/v2/models/{name}").is_success
