"""Where a reply's reasoning starts and ends. The engine follows it token by token, and the frontend
replays the same steps on the finished output, so the two cannot disagree."""

from collections.abc import Sequence
from enum import Enum, auto

from batchmill.worker.engine.request import Mark, ReasoningRules
from batchmill.worker.tokenizing.tokenizer import Tokenizer

# No UTF-8 text has this byte. It tells a tag's own token from ordinary ones that spell the tag.
_TAG = b"\xff"
_MOST_GAP_TOKENS = 2
_MOST_BLANK_TOKENS = 8  # before an opener


class Part(Enum):
    REASONING = auto()  # with its marks, and the line breaks after it
    MARKUP = auto()  # the start of an opener, or the answer's header
    ANSWER = auto()


def mark_of(tokenizer: Tokenizer, text: str) -> Mark:
    tokens = tokenizer.encode(text, add_special_tokens=False)
    if len(tokens) > 1 and tokenizer.token_bytes[tokens[0]].isspace():
        del tokens[0]  # SentencePiece's padding
    tags = (_TAG * (token in tokenizer.added) + tokenizer.token_bytes[token] for token in tokens)
    return Mark(b"".join(tags).lstrip(), tuple(tokens))


class ReasoningTracker:
    """Reasoning opens only before the answer, so a tag within an answer is just text."""

    def __init__(self, tokenizer: Tokenizer, rules: ReasoningRules) -> None:
        self._tokenizer = tokenizer
        self._rules = rules
        marks = rules.opener, rules.closer, rules.header
        self._tags = {t for mark in marks if mark for t in mark.tokens if t in tokenizer.added}
        self._thoughts = [bytearray()] if rules.starts_open else []
        self._recent: list[int] = []  # the tokens since reasoning last opened or closed
        self._length = 0
        self._gap_left = 0
        self.is_thinking = rules.starts_open
        self.is_answering = False
        self.spent = 0  # tokens between the marks
        self.answer_start = 0  # the place of the answer's first token
        self.spill = b""  # what followed the closer within its last token

    @property
    def has_thought(self) -> bool:
        return bool(self._thoughts)

    @property
    def is_opening(self) -> bool:
        """Whether the output ends within markup, which leaves open what follows."""
        return not (self.is_thinking or self.is_answering) and self._pending().startswith(_TAG)

    @property
    def is_blank(self) -> bool:
        """Whether only white space has come where reasoning may still open."""
        return not (self.is_thinking or self.is_answering or self._pending())

    @property
    def text(self) -> str:
        thoughts = (each.replace(_TAG, b"").decode(errors="replace") for each in self._thoughts)
        return "\n\n".join(filter(None, map(str.strip, thoughts)))

    @property
    def next_of_opener(self) -> int | None:
        """The token that would go on to open reasoning, if it may open here."""
        if self.is_thinking or self.is_answering:
            return None
        written = tuple(t for t in self._recent if not self._piece(t).isspace())
        opener = self._rules.opener.tokens
        is_prefix = len(written) < len(opener) and opener[: len(written)] == written
        return opener[len(written)] if is_prefix else None

    @property
    def asides(self) -> list[int]:
        """The tokens that may come next though they are no part of the answer."""
        # It opens only once: Granite goes on with `<response>`, which starts as `<think>` does.
        opening = None if self._thoughts else self.next_of_opener
        tokens = [] if opening is None else [opening]
        return tokens + sorted(self._rules.line_breaks) if self._gap_left else tokens

    @property
    def forced(self) -> int | None:
        """The closer's next token, once the budget is spent."""
        if not (self.is_thinking and self._is_spent):
            return None
        closer = self._rules.closer.tokens
        done = (n for n in range(len(closer) - 1, 0, -1) if tuple(self._recent[-n:]) == closer[:n])
        return closer[next(done, 0)]

    @property
    def banned(self) -> int | None:
        """The token that would open reasoning again after the budget is spent."""
        if not (self._thoughts and self._is_spent):
            return None
        telling = self._rules.opener.tokens[:2][-1]  # the first of several may start an answer too
        return telling if self.next_of_opener == telling else None

    def accept(self, token: int) -> Part:
        self._length += 1
        if self.is_answering:
            return Part.ANSWER
        if self.is_thinking:
            self._think(token)
        elif self._gap_left and token in self._rules.line_breaks:
            self._gap_left -= 1
        elif (part := self._begin(token)) is not Part.REASONING:
            return part
        self.answer_start = self._length
        return Part.REASONING

    def replay(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if self.is_answering:
                return
            self.accept(token)

    @property
    def _is_spent(self) -> bool:
        return self._rules.budget is not None and self.spent >= self._rules.budget

    def _piece(self, token: int) -> bytes:
        piece: bytes = self._tokenizer.token_bytes[token]
        # Either byte decodes to U+FFFD.
        return _TAG + piece if token in self._tags else piece.replace(_TAG, b"\xfe")

    def _pending(self) -> bytes:
        return b"".join(map(self._piece, self._recent)).lstrip()

    def _begin(self, token: int) -> Part:
        self._gap_left = 0
        self._recent.append(token)
        pending, opener, header = self._pending(), self._rules.opener.text, self._rules.header
        if pending.startswith(opener):
            self._thoughts.append(bytearray(pending[len(opener) :]))
            self.is_thinking, self._recent, self.spill = True, [], b""
            return Part.REASONING
        if header and pending == header.text:
            self.is_answering, self.answer_start = True, self._length
            return Part.MARKUP
        is_undecided = opener.startswith(pending) or (header and header.text.startswith(pending))
        if not is_undecided or (not pending and len(self._recent) > _MOST_BLANK_TOKENS):
            self.is_answering = True
        return Part.MARKUP if self.is_opening else Part.ANSWER

    def _think(self, token: int) -> None:
        thought, closer = self._thoughts[-1], self._rules.closer.text
        searched = max(len(thought) - len(closer), 0)
        if token in self._tags or token not in self._tokenizer.special_ids:
            thought += self._piece(token)
        self._recent.append(token)
        self.spent += 1
        if (end := thought.find(closer, searched)) < 0:
            return
        beyond = len(thought) - end
        while self._recent and (beyond := beyond - len(self._piece(self._recent.pop()))) >= 0:
            self.spent -= 1
        self.spill = bytes(thought[end + len(closer) :])
        del thought[end:]
        self.is_thinking, self._recent, self._gap_left = False, [], _MOST_GAP_TOKENS
