from datetime import UTC, datetime
from pathlib import Path

import pytest

from sparse8_service.core.changes import changes_between
from sparse8_service.core.results import TensorMetadata
from sparse8_service.core.signature import Interface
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
    first = http.post(path)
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
        ({"outputs": tensors("z", "y")}, ["the outputs now come in the order 'z', 'y'"]),
        (
            {"input_qparams": (0.5, 4)},
            ["the input's scale and zero point were 0.5 and 3, and are now 0.5 and 4"],
        ),
    ],
)
def test_what_counts_as_a_change(new, changes):
    old = Interface(tensors("a", "b"), tensors("y", "z"), (0.5, 3))
    assert changes_between(old, old._replace(**new)) == changes
