"""Tiny models with random weights, saved as transformers saves them."""

import numpy as np
import torch
import transformers

WORDS = "the a film plot cast was is very not good bad long dull fine and but".split()  # noqa: SIM905
VOCABULARY = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *WORDS, "query", "passage", ":"]
POSITIONS = 48
SIZES = {
    "vocab_size": len(VOCABULARY),
    "pad_token_id": 1,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "max_position_embeddings": POSITIONS,
    "initializer_range": 0.15,
}


def texts(count, seed=0):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS, random.integers(3, 14))) for _ in range(count)]


def bert_tokenizer(**options):
    return transformers.BertTokenizer({word: at for at, word in enumerate(VOCABULARY)}, **options)


def saved(folder, architecture, tokenizer=None, **settings):
    """A setting of None leaves that one of SIZES out."""
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    kind = getattr(transformers, architecture)
    config = {name: value for name, value in (SIZES | settings).items() if value is not None}
    model = kind(kind.config_class(**config)).eval()
    tokenizer = tokenizer or bert_tokenizer()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def relative(found, expected):
    expected = np.asarray(expected)
    assert np.shape(found) == expected.shape
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)
