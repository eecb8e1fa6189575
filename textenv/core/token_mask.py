"""Which tokens may come next: a function of the completion so far, and of nothing else."""

import bisect
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from textenv.core.encoding import ordinary_token
from textenv.core.stop_rules import PARTIAL, StopRules, token_ids
from textenv.errors import require


class TokenMask:
    def __init__(
        self,
        rules: StopRules,
        banned_words: Sequence[str] = (),
        allowed_tokens: Sequence[int | str] | None = None,
        min_new_tokens: int = 0,
    ) -> None:
        lists = not isinstance(banned_words, str) and not isinstance(allowed_tokens, str)
        require(lists, "banned_words and allowed_tokens are lists, not single strings.")
        for word in banned_words:
            require(
                isinstance(word, str), f"banned_words holds {word!r}, which is not text. Put it in quotes."
            )
        require(all(word.strip() for word in banned_words), "banned_words holds an empty word.")
        require(
            0 <= min_new_tokens <= rules.max_new_tokens,
            f"min_new_tokens must be from 0 to max_new_tokens={rules.max_new_tokens}, not {min_new_tokens}.",
        )
        self.rules = rules
        self._min_new_tokens = min_new_tokens
        self._words = BannedWords(rules, banned_words) if banned_words else None
        self._always = np.full(len(rules.tokenizer), allowed_tokens is None)
        allowed_ids = None
        if allowed_tokens is not None:
            allowed_ids = token_ids(rules.tokenizer, allowed_tokens, "allowed")
        self._always[[*(allowed_ids or []), *rules.stop_ids]] = True
        require(self._always.sum() > len(rules.stop_ids), "allowed_tokens leaves only the stop tokens.")
        self.settings: dict[str, Any] = {
            "banned_words": list(banned_words),
            "allowed_tokens": allowed_ids,
            "min_new_tokens": min_new_tokens,
        }

    def __call__(self, completions: Sequence[Sequence[int]]) -> np.ndarray:
        """Booleans, [completions, vocabulary]."""
        allowed = np.tile(self._always, (len(completions), 1))
        stop_ids = sorted(self.rules.stop_ids)  # A model that takes the env may add its own.
        for row, completion in zip(allowed, completions, strict=True):
            if self._words:
                row[self._words.completing(completion)] = False
            row[stop_ids] = len(completion) >= self._min_new_tokens
        return allowed


class BannedWords:
    """Finds the tokens that would complete a banned word in any letter case, however it was spelled so far.

    A token that goes on with more letters, as "assume" does after "ass", completes no word.
    """

    def __init__(self, rules: StopRules, words: Sequence[str]) -> None:
        self._decode = rules.decode
        self._words = [word.strip().lower() for word in words]
        self._pattern = re.compile(rf"(?<![^\W_])(?:{'|'.join(map(re.escape, self._words))})(?![^\W_])")
        # Behind another token, because some tokenizers drop a leading space.
        anchor = ordinary_token(rules.tokenizer)
        skip = len(self._decode(anchor))
        pieces = [self._decode([*anchor, token])[skip:].lower() for token in range(len(rules.tokenizer))]
        self._sorted = sorted((piece, token) for token, piece in enumerate(pieces))
        self._within = [token for token, piece in enumerate(pieces) if self._pattern.search(piece, 1)]
        self._endings: dict[str, list[int]] = {}
        plain = all(word.isascii() for word in self._words)
        self._broken = [] if plain else [token for token, piece in enumerate(pieces) if PARTIAL in piece]

    def completing(self, completion: Sequence[int]) -> list[int]:
        completion = self._tail(completion)
        text = self._decode(completion, is_continued=True).lower()
        found = list(self._within)
        for word in self._words:
            for done in range(len(word)):
                if text.endswith(word[:done]) and not text[: len(text) - done][-1:].isalnum():
                    found += self._ending_with(word[done:])
        for token in self._broken:
            longer = self._decode((*completion, token), is_continued=True).lower()
            if any(match.end() >= len(text.rstrip(PARTIAL)) for match in self._pattern.finditer(longer)):
                found.append(token)
        return found

    def _tail(self, completion: Sequence[int]) -> list[int]:
        """Returns enough of the last tokens to spell the longest word, so that the cost does not grow."""
        needed = count = max(map(len, self._words)) + 4
        while count < len(completion) and len(self._decode(list(completion[-count:]))) < needed:
            count *= 2
        return list(completion[-count:])

    def _ending_with(self, rest: str) -> list[int]:
        if rest not in self._endings:
            first = bisect.bisect_left(self._sorted, (rest,))
            last = bisect.bisect_left(self._sorted, (rest + "\U0010ffff",))
            pieces = self._sorted[first:last]
            self._endings[rest] = [token for piece, token in pieces if not piece[len(rest) :][:1].isalnum()]
        return self._endings[rest]
