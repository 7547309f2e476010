"""A file that cannot be reached is not taken for one that does not exist."""

import pytest
from huggingface_hub import constants, hf_hub_download

from sparse8.errors import FormatError, ParameterError
from sparse8.torch.huggingface import HuggingFaceModel

#: It has a modules.json, and no config_sentence_transformers.json.
EMBEDDER = "intfloat/e5-small-v2"


def test_offline_a_model_is_read_whole_or_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        commit = hf_hub_download(EMBEDDER, name).split("/")[-2]

    def offline():
        with monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            return HuggingFaceModel(EMBEDDER)

    with pytest.raises(FormatError, match=r"does not say whether .* has modules\.json"):
        offline()
    online = HuggingFaceModel(EMBEDDER, revision=commit)
    assert (online.settings.task, online.revision) == ("embed", commit)
    assert offline().settings == online.settings


def test_a_folder_has_no_revisions(tmp_path):
    with pytest.raises(ParameterError, match="is a folder"):
        HuggingFaceModel(str(tmp_path), revision="main")
