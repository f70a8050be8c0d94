"""Turns a stream of tokens into a stream of whole characters."""

from pykvweb.host import Tokenizer

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class TextStream:
    """A token's text depends on the tokens before it, so each is decoded after its predecessors."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int]) -> None:
        self._tokenizer = tokenizer
        self._shown = prompt[-4:]  # a character has at most four bytes
        self._held: list[int] = []

    def add(self, token: int, last: bool) -> str:
        """The text that this token completes. A character that the last token leaves unfinished is dropped."""
        self._held.append(token)
        text = self._tokenizer.decode(self._shown + self._held)[len(self._tokenizer.decode(self._shown)) :]
        if text.endswith(_UNFINISHED):
            return text.rstrip(_UNFINISHED) if last else ""
        if text:
            self._shown, self._held = self._held, []
        return text
