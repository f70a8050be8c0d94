"""What both tokenizers provide."""

from collections.abc import Sequence
from typing import Protocol


class Tokenizer(Protocol):
    def encode(self, text: str, special: bool) -> list[int]:
        """With `special`, start and end tokens are added as the tokenizer's own file says."""

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens are left out."""
