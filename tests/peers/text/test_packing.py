"""The common architectures, as `compress` writes them, run as one compiled program."""

import numpy as np
import pytest

from tests.peers.text.test_architectures import WORKING
from tests.peers.text.tiny import saved, texts

ARCHITECTURES = {
    "BertModel": {},
    "BertForTokenClassification": {},
    "BertForQuestionAnswering": {},
    "BertForSequenceClassification": {"num_labels": 1},
    "DistilBertForSequenceClassification": {"hidden_dim": 64},
    "ModernBertModel": WORKING["ModernBERT"][1],
    "MPNetModel": {},
    "NomicBertModel": {},
    "XLMRobertaForSequenceClassification": {},
}
TAKE_PAIRS = "BertForQuestionAnswering", "BertForSequenceClassification"


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_it_is_compiled_and_a_text_gets_the_bits_that_it_gets_alone(compressed, architecture):
    _, tokenizer = saved("m", architecture, num_hidden_layers=2, **ARCHITECTURES[architecture])
    ours = compressed(pairs=architecture in TAKE_PAIRS)

    def tokens(batch):
        found = tokenizer(batch, padding=True, truncation=True, max_length=40, return_tensors="np")
        return {spec.name: found[spec.name] for spec in ours.inputs}

    batch = [*texts(4, seed=1), " ".join(texts(6, seed=2))]
    assert "onnxruntime" not in {step.kind for step in ours.profile(tokens(batch))}
    together = ours(tokens(batch))
    for row, text in enumerate(batch):
        for name, (alone,) in ours(tokens([text])).items():
            assert np.array_equal(together[name][row, : len(alone)], alone)
            assert not together[name][row, len(alone) :].any()
