"""`sparse8 serve --model NAME=FILE`."""

import subprocess

import pytest

from sparse8_service.process.settings import Settings
from tests.servers import COMMAND, clean_environment, running_server
from tests.service.calls import connect, file_of, mark_of, marked, versions


def test_each_file_becomes_its_names_newest_version_unless_it_already_is(tmp_path):
    same, changed = tmp_path / "a b=c.safetensors", tmp_path / "new.json"
    same.write_bytes(file_of(marked(1)))
    changed.write_bytes(file_of(marked(2), format="json"))
    for name in "same", "changed":
        (folder := tmp_path / "store/models" / name).mkdir(parents=True)
        (folder / "1.safetensors").write_bytes(same.read_bytes())
    flags = "--store", tmp_path / "store", "--model", f"same={same}", f"--model=changed={changed}"
    with running_server(*flags) as server, connect(server) as http:
        assert (mark_of(http, "same"), versions(http, "same")) == (1, [1])
        assert (mark_of(http, "changed"), versions(http, "changed")) == (2, [1, 2])


def test_the_variable_takes_several(monkeypatch):
    monkeypatch.setenv("SPARSE8_MODEL", "a=x,y.onnx, b=/z.json")
    assert Settings().model == ("a=x,y.onnx", "b=/z.json")


@pytest.mark.parametrize(("given", "words"), [("m.json", "NAME=FILE"), ("m=absent.json", "absent")])
def test_a_mistake_is_one_line_of_error(tmp_path, given, words):
    command = [*COMMAND, "--port=0", f"--store={tmp_path}", "--model", given]
    ended = subprocess.run(command, env=clean_environment(), capture_output=True, text=True)
    (line,) = ended.stderr.splitlines()
    assert (ended.returncode, line[:14]) == (1, "error: --model")
    assert words in line
