"""Files for the readers to read."""

import zipfile
from io import BytesIO
from pathlib import Path

from sparse8 import formats

FIXTURES = Path(__file__).parents[1] / "fixtures"
#: Two static 16x16 layers, with a ReLU between them.
CHAIN = formats.read((FIXTURES / "version_1.safetensors").read_bytes(), "safetensors")


def same_layers(first, second):
    return formats.write(first, "json") == formats.write(second, "json")


def unzipped(data):
    with zipfile.ZipFile(BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(members):
    buffer = BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()
