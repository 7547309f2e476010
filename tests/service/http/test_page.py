"""The page as HTML. tests/peers opens it in a browser."""

import html
import json
import re
import subprocess
from pathlib import Path

import pytest

from sparse8_service.http.page.curl_example import curl_command
from sparse8_service.http.page.routes import MODELS_A_PAGE
from sparse8_service.registry.signature import TensorMetadata
from tests.layers import PAIRS, random_state
from tests.service.calls import file_of, marked, upload


def command_of(page):
    (command,) = re.findall(r"<pre>(.*?)</pre>", page.text, re.DOTALL)
    return html.unescape(command)


def shell(command):
    return json.loads(subprocess.run(["sh", "-c", command], capture_output=True, check=True).stdout)


@pytest.mark.parametrize("state", [random_state(6, 8, **PAIRS), random_state(6, 100_000)])
def test_the_command_runs_and_the_page_counts_it(http, name, state):
    upload(http, name, state)
    assert shell(command_of(http.get("/", params={"model": name})))["outputs"][0]["shape"] == [1, 6]
    cells = re.findall(r'<td class="number">(.*?)</td>', http.get(f"/?model={name}").text)
    assert cells[2:4] == ["1", "0"]
    assert cells[4].endswith("s")


@pytest.mark.parametrize("size", [0, 1, 2, 5000])
def test_names_reach_the_server_as_text_whatever_the_shell_makes_of_them(size):
    name = "'\"$(echo x)`echo y`\\\n%s!"
    tensor = TensorMetadata(name=name, datatype="BOOL", shape=[-1, size])
    stand_in = 'curl() { [ "$2" = -d ] && printf %s "$3" || cat; }\n'
    body = shell(stand_in + curl_command("http://host/a b", [tensor, tensor], False))
    sent = {"name": name, "datatype": "BOOL", "shape": [1, size], "data": [True] * size}
    assert body == {"inputs": [sent, sent]}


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
    assert page.count("<pre>") == MODELS_A_PAGE
    assert f'href="?from={name}-{MODELS_A_PAGE}"' in page


def test_an_unknown_name_stays_text_and_a_foreign_page_is_kept_out(http):
    page = http.get("/", params={"model": "<script>"})
    assert page.status_code == 404
    assert "&lt;script&gt;" in page.text
    assert "<script" not in page.text
    assert http.get("/", headers={"Host": "foreign.example"}).status_code == 403
