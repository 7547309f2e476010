"""The page as HTML. tests/peers opens it in a browser."""

import html
import json
import re
import subprocess
from pathlib import Path

import pytest

from sparse8 import TextModel, formats
from sparse8.spec import ChainState, LayerState, Metadata
from sparse8_service.http.page.curl_example import tensor_command
from sparse8_service.http.page.routes import MODELS_A_PAGE
from sparse8_service.registry.signature import TensorMetadata
from tests.layers import PAIRS, random_state
from tests.runtime.network.graphs import floats, state_of
from tests.service.calls import file_of, marked, upload
from tests.text.models import text_state


def command_of(page):
    (command,) = re.findall(r"<pre [^>]*>(.*?)</pre>", page.text, re.DOTALL)
    return html.unescape(command)


def shell(command):
    return json.loads(subprocess.run(["sh", "-c", command], capture_output=True, check=True).stdout)


@pytest.mark.parametrize("state", [random_state(6, 8, **PAIRS), random_state(6, 100_000)])
def test_the_command_runs_and_the_page_counts_it(http, name, state):
    upload(http, name, state)
    assert shell(command_of(http.get("/", params={"model": name})))["outputs"][0]["shape"] == [1, 6]
    cells = re.findall(r'class="number">([^<]*)</td>', http.get(f"/?model={name}").text)
    assert cells[2:4] == ["1", "0"]
    assert cells[4].endswith("s")


@pytest.mark.parametrize("size", [0, 1, 2, 5000])
def test_names_reach_the_server_as_text_whatever_the_shell_makes_of_them(size):
    name = "'\"$(echo x)`echo y`\\\n%s!"
    tensor = TensorMetadata(name=name, datatype="BOOL", shape=[-1, size])
    stand_in = 'curl() { [ "$2" = -d ] && printf %s "$3" || cat; }\n'
    body = shell(
        stand_in + tensor_command("http://host/a b", [tensor] * 2, {name: [1, size]}, False)
    )
    sent = {"name": name, "datatype": "BOOL", "shape": [1, size], "data": [True] * size}
    assert body == {"inputs": [sent, sent]}


def test_the_command_for_an_image_with_a_free_channel_axis_runs(http, server, name):
    text = """g (float[n, channels, height, width] image) => (float[n, 24] y) {
        maps = Conv(image, filters)
        means = ReduceMean<axes=[2, 3], keepdims=0>(maps)
        y = LAYER a (means)
    }"""
    (folder := Path(server.store, "models", name)).mkdir()
    state = state_of(text, {"filters": floats(24, 3, 3, 3)})
    formats.write_file(state, folder / "1.safetensors")
    assert shell(command_of(http.get(f"/?model={name}")))["outputs"][0]["shape"] == [1, 24]


@pytest.mark.parametrize("task", ["embed", "rerank", "classify", "tag"])
def test_a_text_model_has_a_box_and_a_command_that_take_text(http, server, name, task):
    (folder := Path(server.store, "models", name)).mkdir()
    formats.write_file(state := text_state(task), folder / "1.safetensors")
    text, others = "a good <film>", ["the </textarea> plot", "a good <film>"]
    page = http.post(f"/?model={name}", data={"text": text, "others": "\r\n".join(others)})
    model = TextModel(state)
    expected = {
        "embed": lambda: 1.0,
        "rerank": lambda: model.rerank(text, others).max(),
        "classify": lambda: model.classify([text]).max(),
        "tag": lambda: model.tag([text])[0][0]["score"],
    }[task]()
    assert re.findall(r'</bdi></td><td class="number">(.*?)<', page.text)[0] == f"{expected:.3f}"
    assert "<film>" not in page.text
    assert isinstance(shell(command_of(page)), list)
    assert http.delete(f"/v2/models/{name}").is_success


def test_the_card_and_the_names_are_shown_as_text(http, name):
    card = {"source": "<b>tiny", "report": {"agreement": 0.97125}, "warnings": ["<i>few samples"]}
    metadata = Metadata(card=card, columns=tuple("wxy<"), labels=("<spam>",), sparsity=0.25)
    file = formats.write(ChainState([LayerState.parse(marked(1))], metadata), "safetensors")
    http.put(f"/v2/models/{name}?format=safetensors", content=file).raise_for_status()
    page = http.get(f"/?model={name}").text
    for text in "<b>tiny", "0.971", "<i>few samples", "w, x, y, <", "<spam>", "25% sparse":
        assert html.escape(text) in page


def test_looking_loads_nothing_and_a_damaged_version_is_named(http, server, name):
    folder = Path(server.store, "models", name)
    folder.mkdir()
    (folder / "1.safetensors").write_bytes(file_of(marked(1)))
    (folder / "2.safetensors").write_bytes(b"damaged")
    assert "is damaged" in http.get(f"/?model={name}").text
    older = http.get(f"/?model={name}&version=1")
    assert f"{name}/versions/1/infer" in command_of(older)
    assert older.text.count("not loaded") == 2


def test_many_models_take_several_pages(http, server, name):
    for index in range(MODELS_A_PAGE + 1):
        folder = Path(server.store, "models", f"{name}-{index:02}")
        folder.mkdir()
        (folder / "1.safetensors").write_bytes(file_of(marked(1)))
    page = http.get(f"/?from={name}").text
    assert page.count("<pre ") == MODELS_A_PAGE
    assert f'href="?from={name}-{MODELS_A_PAGE}"' in page


def test_an_unknown_name_stays_text_and_a_foreign_page_is_kept_out(http):
    page = http.get("/", params={"model": "<script>"})
    assert page.status_code == 404
    assert "&lt;script&gt;" in page.text
    assert page.text.count("<script") == 1  # the page's own
    assert http.get("/", headers={"Host": "foreign.example"}).status_code == 403
