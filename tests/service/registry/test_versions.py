import pytest

from sparse8 import formats
from tests import reference
from tests.layers import PAIRS, assert_same, random_state
from tests.service.calls import ask, assert_refused, file_of, mark_of, marked, upload, versions


def test_an_upload_describes_its_layers(http, name):
    response = upload(http, name, random_state(6, 8, (2, 2), sparsity=0))
    assert response.status_code == 201
    answer = response.json()
    assert answer["layers"][0].pop("bytes") >= 48
    layer = {"out_features": 6, "in_features": 8, "block": [2, 2], "sparsity": 0}
    assert answer.items() >= {"name": name, "version": "1", "layers": [layer]}.items()
    assert (answer["kind"], answer["warnings"]) == ("chain", [])


def test_equal_content_in_any_format_makes_no_new_version(http, name):
    upload(http, name, marked(1))
    again = upload(http, name, marked(1), format="json")
    assert (again.status_code, again.json()["version"]) == (200, "1")


def test_the_highest_live_version_serves_and_numbers_are_never_reused(http, name):
    model = f"/v2/models/{name}"
    assert [upload(http, name, marked(mark)).status_code for mark in (10, 20, 10)] == [201] * 3
    assert [mark_of(http, f"{name}/versions/{each}") for each in (1, 2, 3)] == [10, 20, 10]

    assert http.delete(f"{model}/versions/3").status_code == 204
    assert (mark_of(http, name), versions(http, name)) == (20, [1, 2])
    assert_refused(ask(http, f"{name}/versions/3"), 404, "unknown_model", "version 3")
    assert_refused(http.delete(f"{model}/versions/3"), 404, "unknown_model")

    assert http.delete(model).status_code == 204
    assert versions(http, name) == []
    for suffix in ("", "/ready", "/config", "/weights", "/versions/1"):
        assert_refused(http.get(model + suffix), 404, "unknown_model", name)
    assert upload(http, name, marked(20)).json()["version"] == "4"


def test_awkward_names_stay_apart(http):
    names = ["case", "Case", "CASE", "weights", "infer", "versions", "a.", "a..b", "Z" * 128]
    for mark, name in enumerate(names):
        assert upload(http, name, marked(mark)).status_code == 201
    for mark, name in enumerate(names):
        assert (mark_of(http, name), versions(http, name)) == (mark, [1])


def test_metadata_config_and_index(http, name):
    upload(http, name, random_state(6, 8, **PAIRS))
    model = f"/v2/models/{name}"
    metadata = http.get(model).json()
    assert metadata == http.get(f"{model}/versions/1").json()
    assert metadata["versions"] == ["1"]
    assert metadata["inputs"] == [{"name": "input", "datatype": "UINT8", "shape": [-1, 8]}]
    assert metadata["outputs"] == [{"name": "output", "datatype": "UINT8", "shape": [-1, 6]}]
    assert metadata["layers"][0]["input_zero_point"] == 120
    config = http.get(f"{model}/config").json()
    assert config["output"] == [{"name": "output", "data_type": "TYPE_UINT8", "dims": [-1, 6]}]
    assert http.get(f"{model}/ready").json() == {"name": name, "ready": True}
    entry = {"name": name, "version": "1", "state": "READY"}
    assert entry in http.post("/v2/repository/index").json()


@pytest.mark.parametrize("format", formats.WRITABLE)
def test_a_download_holds_the_same_matrix(http, name, format):
    state = random_state(6, 8, **PAIRS)
    upload(http, name, state)
    (downloaded,) = formats.read(
        http.get(f"/v2/models/{name}/weights?format={format}").content, format
    )
    assert_same(reference.dense(downloaded.to_fields()), reference.dense(state))


def test_large_files_go_through_a_child_process_both_ways(http, name):
    upload(http, name, marked(7, channels=300_000))
    document = http.get(f"/v2/models/{name}/weights").content
    assert http.put(f"/v2/models/{name}", content=document).status_code == 200
    spoiled = document.replace(b"129]", b"256]")
    assert_refused(http.put(f"/v2/models/{name}", content=spoiled), 400, "invalid_state", "256")


def test_layer_picks_from_a_file(http, name):
    content = file_of(random_state(6, 8), random_state(8, 6))
    response = http.put(f"/v2/models/{name}?format=safetensors&layer=1&layer=0", content=content)
    assert [layer["out_features"] for layer in response.json()["layers"]] == [8, 6]
