"""The public model: loading, and the checks and the loop around a session."""

import asyncio
import os
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

from pykvweb import checks
from pykvweb.checks import Floats
from pykvweb.closing import Closing
from pykvweb.device import Device, require_device
from pykvweb.errors import CacheFullError, InputError, ModelError
from pykvweb.host import Tokenizer, load_tokenizer, open_source
from pykvweb.llm.builder import HISTORY
from pykvweb.llm.caches import ModelFormat, cache_specs, layer_formats
from pykvweb.llm.calibrate import sample_layers
from pykvweb.llm.chat import Messages
from pykvweb.llm.checkpoint import Checkpoint, read_checkpoint
from pykvweb.llm.llama import Llama
from pykvweb.llm.session import Session
from pykvweb.llm.text import TextStream
from pykvweb.llm.weights import Progress, Weights
from pykvweb.planner import CacheSpec

_BURST_SECONDS = 0.15  # steps between readbacks double while they take less: past a slow readback, yet still a stream


@dataclass(frozen=True)
class Piece:
    """One generated token. `text` is empty while a character is unfinished."""

    text: str
    token: int
    row: int = 0


async def load(
    model: str | os.PathLike[str],
    *,
    device: Device,
    format: ModelFormat = "q8",
    capacity: int | None = None,
    token: str | None = None,
    progress: Progress | None = None,
) -> "Model":
    """Load a model from a hub id, a folder or a URL. `capacity` is 4,096 tokens by default, or the model's limit."""
    require_device(device)
    layer_formats(format)
    source = open_source(model, token)
    checkpoint = await read_checkpoint(source)
    cache_specs(checkpoint.family, format, capacity)
    description = await source.text("tokenizer.json")
    tokenizer = None if description is None else await load_tokenizer(description)
    weights = Weights(device, checkpoint.family.stacks())
    with weights.closed_on_error():
        await weights.load(source, checkpoint.weight_files, progress or (lambda done, total: None))
        return await Model.create(checkpoint, tokenizer, weights, format, capacity)


async def _open_session(
    family: Llama, tokenizer: Tokenizer | None, weights: Weights, specs: list[CacheSpec], context: int, decode: bool
) -> Session:
    if not weights.samples and any(spec.ends for spec in specs):
        weights.samples = await sample_layers(family, weights, tokenizer)
    session = Session(family, weights, specs)
    with session.closed_on_error():
        for layer, cache in enumerate(session.caches):
            if cache.spec.ends:
                cache.store.calibrate(weights.samples[layer].table(cache.spec, context))
        await session.build(decode)
    return session


class Model(Closing):
    """Weights with one conversation's caches. Make one with `kv.load`."""

    def __init__(
        self, checkpoint: Checkpoint, tokenizer: Tokenizer | None, session: Session, format: ModelFormat
    ) -> None:
        self.format = format
        self.config = checkpoint.family
        self.device = session.device
        self.session = session
        self._checkpoint = checkpoint
        self._tokenizer = tokenizer
        self.end_tokens = set(checkpoint.end_tokens)
        end = checkpoint.template.special_tokens.get("eos_token")
        if tokenizer and isinstance(end, str) and len(ids := tokenizer.encode(end, False)) == 1:
            self.end_tokens.update(ids)
        self._lock = asyncio.Lock()
        self._owner: object = None  # the generation whose tokens the caches hold
        self._closed = False
        session.weights.users += 1

    @classmethod
    async def create(
        cls,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer | None,
        weights: Weights,
        format: ModelFormat,
        capacity: int | None,
    ) -> "Model":
        specs = cache_specs(checkpoint.family, format, capacity)
        session = await _open_session(checkpoint.family, tokenizer, weights, specs, specs[0].capacity, decode=True)
        with session.closed_on_error():
            await session.device.check()
        return cls(checkpoint, tokenizer, session, format)

    @property
    def capacity(self) -> int:
        return self.session.capacity

    @property
    def cache_bytes(self) -> int:
        """GPU bytes of every layer's cache, as allocated."""
        return self.session.cache_bytes

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.session.close()
            self.session.weights.release()

    async def with_cache(self, format: ModelFormat | None = None, capacity: int | None = None) -> "Model":
        """Another conversation over the same weights. What is left out stays as it is here."""
        self._require_open()
        format = self.format if format is None else format
        capacity = self.capacity if capacity is None else capacity
        return await Model.create(self._checkpoint, self._tokenizer, self.session.weights, format, capacity)

    async def open_session(
        self, format: ModelFormat, capacity: int, batch: int, context: int, decode: bool = False
    ) -> Session:
        """Empty caches apart from the conversation's, calibrated as for a capacity of `context`."""
        self._require_open()
        specs = cache_specs(self.config, format, capacity, batch)
        return await _open_session(self.config, self._tokenizer, self.session.weights, specs, context, decode)

    @property
    def chats(self) -> bool:
        """Whether the model has a chat template."""
        return self._checkpoint.template.exists

    def encode(self, prompt: str | Messages, *, tools: Sequence[Any] | None = None) -> list[int]:
        """The ids of a text, or of messages in the chat template, which writes its own start token."""
        text = prompt if isinstance(prompt, str) else self._checkpoint.template.render(prompt, tools)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text has a lone surrogate at character {error.start}; decode it as UTF-8") from None
        ids = self._require_tokenizer().encode(text, isinstance(prompt, str))
        if max(ids, default=0) >= self.config.vocab_size:
            raise ModelError(f"the tokenizer gives id {max(ids)}, past the model's {self.config.vocab_size} tokens")
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        """The text of these ids, less special tokens."""
        return self._require_tokenizer().decode(self._checked_ids(ids))

    async def logits(self, ids: Sequence[Sequence[int]], last: int | None = None) -> Floats:
        """[batch, tokens or last, vocab], from empty caches of its own. With `last`, rows may differ in length."""
        self._require_open()
        try:
            rows = [self._checked_ids(row) for row in ids]
        except TypeError:
            raise InputError("ids must be a list of rows of token ids, such as [llm.encode(text)]") from None
        lengths = [len(row) for row in rows]
        if not min(lengths, default=0) or (last is None and len(set(lengths)) > 1):
            raise InputError(f"the rows have {lengths} tokens; each needs at least one, and without last=, as many")
        self._require_room(max(lengths))
        count = lengths[0] if last is None else checks.integer("last", last, 1, min(lengths))
        with await self.open_session(self.format, max(lengths), len(rows), self.capacity) as session:
            await session.feed([row[:-count] for row in rows])
            return await session.score([row[-count:] for row in rows])

    async def generate(
        self,
        prompt: str | Messages,
        max_tokens: int = 128,
        temperature: float = 0.0,
        seed: int | None = None,
        *,
        tools: Sequence[Any] | None = None,
    ) -> AsyncIterator[Piece]:
        """Continue a text, or answer messages, until an end token or `max_tokens`. Temperature 0 is greedy."""
        self._require_open()
        left = checks.integer("max_tokens", max_tokens, 0)
        temperature = checks.number("temperature", temperature, 0)
        seed = secrets.randbits(64) if seed is None else checks.integer("seed", seed, 0, 2**64 - 1)
        ids = self.encode(prompt, tools=tools)
        if not ids:
            raise InputError("the prompt has no tokens; give some text to continue")
        self._require_room(len(ids))
        text = TextStream(self._require_tokenizer(), ids)
        burst = 1
        while left:
            self._require_room(len(ids))
            started = time.perf_counter()
            steps = min(burst, left, self.capacity - len(ids) + 1)
            tokens = await self._sample(text, ids, steps, temperature, seed)
            if burst == 1 or time.perf_counter() - started < _BURST_SECONDS:
                burst = min(2 * burst, HISTORY)
            for token in tokens:
                if token in self.end_tokens:
                    return
                ids.append(token)
                left -= 1
                yield Piece(text.add(token, last=not left), token)

    async def _sample(self, owner: object, ids: list[int], steps: int, temperature: float, seed: int) -> list[int]:
        # The lock is not held across a yield: an abandoned generator would keep it. One that finds the caches
        # taken by another fills them again.
        async with self._lock:
            self._require_open()
            held, self._owner = self._owner is owner, None
            if not held:
                self.session.set_lengths([0])
                await self.session.feed([ids[:-1]])
            tokens = await self.session.sample(ids[-1:], steps, temperature, seed)
            self._owner = owner
            return [int(token) for token in tokens[0]]

    def _checked_ids(self, ids: Sequence[int]) -> list[int]:
        return [checks.integer("a token id", token, 0, self.config.vocab_size - 1) for token in ids]

    def _require_room(self, tokens: int) -> None:
        if tokens > self.capacity:
            raise CacheFullError(
                f"the cache is full: {tokens} tokens pass its capacity of {self.capacity}; "
                "use a larger capacity, or a shorter text"
            )

    def _require_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ModelError("this model has no tokenizer.json, so it takes only token ids, through logits()")
        return self._tokenizer

    def _require_open(self) -> None:
        if self._closed:
            raise InputError("this model is closed; load it again")
