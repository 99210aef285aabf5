"""Prompts of an exact number of tokens, whose words recur about as often as those of prose."""

import numpy as np

_WORDS = 400_000  # counting each way to punctuate a word
_ZIPF_EXPONENT, _ZIPF_SHIFT = 1.1, 2.7
_MARKS = (",", ".", "'s", "?", ".\n\nThe", ":", ")")


class RandomProse:
    """The commonest words are the tokenizer's own. Rarer ones have an ending, or a mark."""

    def __init__(self, tokenizer):
        self._random = np.random.default_rng(0)
        pieces = [tokenizer.decode([token]) for token in range(tokenizer.get_vocab_size())]
        stems = [piece for piece in pieces if piece[:1] == " " and piece[1:].isalpha()]
        endings = [piece for piece in pieces if piece.isalpha()]
        endings += _MARKS * (len(endings) // len(_MARKS))
        pairs = self._random.integers((len(stems), len(endings)), size=(_WORDS, 2)).tolist()
        words = [stems[stem] + endings[ending] for stem, ending in pairs]
        for rank, stem in enumerate(stems):
            words[rank + rank // 3] = stem
        encoded = tokenizer.encode_batch_fast(words, add_special_tokens=False)
        self._words = np.array(words, object)
        self._lengths = np.array([len(encoding) for encoding in encoded])
        self._filler = stems[0]
        weights = (np.arange(_WORDS) + _ZIPF_SHIFT) ** -_ZIPF_EXPONENT
        self._cumulative = weights.cumsum() / weights.sum()

    def text(self, tokens, is_prose=True):
        """Unless it `is_prose`, rare words are as likely as common ones."""
        draws = self._random.random(tokens)
        ranks = self._cumulative.searchsorted(draws) if is_prose else (draws * _WORDS).astype(int)
        ranks = ranks[self._lengths[ranks].cumsum() <= tokens]
        return "".join(self._words[ranks]) + self._filler * (tokens - self._lengths[ranks].sum())
