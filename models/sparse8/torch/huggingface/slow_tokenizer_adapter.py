"""A tokenizer that only transformers can run. It makes the samples, but no file can carry it."""

from collections.abc import Sequence
from typing import Any

from sparse8.spec.text import TextSettings
from sparse8.text.tokenizer import Sample, Tokens

#: Far more than tokens have on average. A sample need not be read past that.
_CHARACTERS_A_TOKEN = 32


class PythonTokenizer:
    def __init__(self, tokenizer: Any, settings: TextSettings, lowercases: bool) -> None:
        self._tokenizer, self._lowercases = tokenizer, lowercases
        self.settings = settings
        self.vocabulary_size = len(tokenizer)
        self.special_ids = frozenset(tokenizer.all_special_ids)

    def encode(self, samples: Sequence[Sample], prompt: str = "") -> list[Tokens]:
        prompt_ids = self._encoded([prompt])["input_ids"] if prompt else []
        prompt_length = len(prompt_ids) - (bool(prompt_ids) and prompt_ids[-1] in self.special_ids)
        found = []
        for sample in samples:
            first, *second = [sample] if isinstance(sample, str) else sample
            encoded = self._encoded([prompt + first, *second])
            ids = encoded["input_ids"]
            is_full = len(ids) == self.settings.max_tokens
            found.append(Tokens(ids, encoded["token_type_ids"], prompt_length, is_full, [], []))
        return found

    def _encoded(self, texts: Sequence[str]) -> Any:
        limit = self.settings.max_tokens
        size = _CHARACTERS_A_TOKEN * limit
        parts = [
            it[:size] if self.settings.truncation_side == "right" else it[-size:] for it in texts
        ]
        if self._lowercases:
            parts = [part.lower() for part in parts]
        return self._tokenizer(
            *parts, truncation=True, max_length=limit, return_token_type_ids=True
        )
