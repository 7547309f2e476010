from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import pytest

from sparse8 import formats
from sparse8.spec import ChainState, LayerState, Metadata
from sparse8_service.core.management.rollout import changes_between, silent_changes
from sparse8_service.registry.signature import Signature, TensorMetadata, signature_of
from tests.layers import PAIRS, random_state
from tests.runtime.network.graphs import state_of
from tests.service.calls import assert_refused, file_of, mark_of, marked, upload, versions


def store(server, name, *files):
    """Versions that the server has never loaded."""
    folder = Path(server.store, "models", name)
    folder.mkdir()
    for version, data in enumerate(files, 1):
        (folder / f"{version}.safetensors").write_bytes(data)


def test_a_roll_back_is_a_new_version_and_its_retry_is_not(http, server, name):
    store(server, name, file_of(marked(1)), file_of(marked(2, channels=3)))
    path = f"/v2/models/{name}/versions/1/promote?to={name}"
    assert_refused(http.post(path), 409, "would_break_callers", "FP32 [-1, 3]", "force")
    assert versions(http, name) == [1, 2]
    first = http.post(f"{path}&force=true")
    assert (first.status_code, first.json()["version"], mark_of(http, name)) == (201, "3", 1)
    change = "the output 'output' was FP32 [-1, 3], and is now FP32 [-1, 1]"
    assert first.json()["changes"] == [change]
    again = http.post(path)
    assert (again.status_code, again.json()["version"], again.json()["changes"]) == (200, "3", [])


def test_a_refused_promotion_changes_nothing(http, server, name):
    data = file_of(marked(1))
    store(server, name, data[:-1] + bytes([data[-1] ^ 1]), data)
    model = f"/v2/models/{name}"
    assert_refused(http.post(f"{model}/versions/1/promote?to={name}"), 500, "damaged_model")
    assert_refused(http.post(f"{model}/versions/9/promote?to={name}"), 404, "unknown_model")
    assert_refused(http.post(f"{model}/promote"), 400, "invalid_request", "'to' is required")
    assert_refused(http.post(f"{model}/promote?to=../x"), 400, "invalid_request", "'../x'")
    assert_refused(http.post(f"{model}/promote?to=a&version=1"), 400, "invalid_request")
    assert versions(http, name) == [1, 2]


def put(http, name, layer, query="", **metadata):
    state = ChainState([LayerState.parse(layer)], Metadata(**metadata))
    content = formats.write(state, "safetensors")
    return http.put(f"/v2/models/{name}?format=safetensors{query}", content=content)


def test_an_upload_that_would_read_a_request_as_other_numbers_needs_force(http, name):
    scaled = marked(1) | {"input_scale": 0.5, "input_zero_point": 3}
    names = {"columns": tuple("abcd"), "labels": ("spam",)}
    put(http, name, scaled, **names).raise_for_status()
    for layer, changed, word in [
        (scaled | {"input_scale": 0.25}, {}, "0.25"),
        (scaled, {"columns": tuple("abdc")}, "column 2"),
        (scaled, {"labels": ("ham",)}, "'ham'"),
    ]:
        assert_refused(put(http, name, layer, **names | changed), 409, "would_break_callers", word)
    assert_refused(put(http, name, scaled, "&force=please"), 400, "invalid_request", "force")
    assert versions(http, name) == [1]
    forced = put(http, name, scaled | {"input_scale": 0.25}, "&force=true", **names)
    assert (forced.status_code, len(forced.json()["changes"])) == (201, 1)


def test_an_upload_whose_old_callers_get_an_error_needs_no_force(http, server, name):
    store(server, name, file_of(random_state(2, 8, **PAIRS)))
    assert put(http, name, random_state(2, 12, **PAIRS | {"input_scale": 0.5})).status_code == 201


def test_a_networks_stored_input_scale_counts():
    def signature(scale):
        text = """g (uint8[n, 24] x) => (float[n, 24] y) {
            real = DequantizeLinear(x, scale)
            y = LAYER a (real)
        }"""
        return signature_of(state_of(text, {"scale": scale}))

    assert silent_changes(signature(0.5), signature(0.5)) == []
    assert silent_changes(signature(0.5), signature(0.25)) == [
        "the input's scale and zero point were 0.5 and 0, and are now 0.25 and 0"
    ]


def test_the_card_and_the_names_survive_upload_promotion_and_download(http, name):
    card = {"source": "<b>tiny</b>", "warnings": ["it was judged on 3 samples"]}
    names = {"columns": ["a", "b", "c", "<d>"], "labels": ["ham", "spam"]}
    uploaded = put(http, f"{name}.staging", marked(1, 2), card=card, sparsity=0.25, **names).json()
    promoted = http.post(f"/v2/models/{name}.staging/promote?to={name}").json()
    assert uploaded["warnings"] == promoted["warnings"] == card["warnings"]
    stored = http.get(f"/v2/models/{name}/weights?format=safetensors")
    expected = names | {"card": card, "sparsity": 0.25, "bytes": len(stored.content)}
    for answer in uploaded, promoted, http.get(f"/v2/models/{name}").json():
        assert expected.items() <= answer.items()
    assert stored.headers["content-disposition"] == f'attachment; filename="{name}-1.safetensors"'
    for format in "safetensors", "json":
        file = http.get(f"/v2/models/{name}/weights?format={format}").content
        metadata = formats.read(file, format).metadata
        assert (metadata.card, metadata.labels) == (card, ("ham", "spam"))


def test_an_upload_replaces_a_damaged_version(http, server, name):
    store(server, name, b"damaged")
    assert upload(http, name, marked(1)).json()["changes"] == []


def test_the_list_gives_size_date_memory_and_the_default(http, server, name):
    started = datetime.now(UTC)
    files = file_of(marked(1)), file_of(marked(2, channels=50))
    store(server, name, *files)
    mark_of(http, f"{name}/versions/1")
    listed = [each for each in http.get("/v2/models").json()["models"] if each["name"] == name]
    assert [(each["bytes"], each["loaded"], each["default"]) for each in listed] == [
        (len(files[0]), True, False),
        (len(files[1]), False, True),
    ]
    assert abs((datetime.fromisoformat(listed[0]["created"]) - started).total_seconds()) < 300


def tensors(*names):
    return [TensorMetadata(name=name, datatype="FP32", shape=[-1]) for name in names]


@pytest.mark.parametrize(
    ("new", "changes"),
    [
        ({}, []),
        ({"inputs": tensors("b", "a")}, []),
        (
            {"inputs": tensors("a", "c")},
            ["the input 'b' is gone", "the input 'c' is new: FP32 [-1]"],
        ),
        ({"columns": ("v", "u")}, ["column 0 was 'u', and is now 'v'"]),
        ({"columns": None, "labels": None}, []),
        ({"labels": ("no", "yes", "maybe")}, ["there were 2 labels, and are now 3"]),
        ({"outputs": tensors("z", "y")}, ["the outputs now come in the order 'z', 'y'"]),
        (
            {"input_qparams": {"a": (0.5, 4)}},
            ["the input 'a''s scale and zero point were 0.5 and 3, and are now 0.5 and 4"],
        ),
    ],
)
def test_what_counts_as_a_change(new, changes):
    old = Signature(
        tensors("a", "b"), tensors("y", "z"), {"a": (0.5, 3)}, ("u", "v"), ("no", "yes")
    )
    assert changes_between(old, replace(old, **new)) == changes
