"""Frozen models that write text for a scorer: `writer(prompts, max_new_tokens=150, stop=()) -> texts`.

A writer is greedy and keeps the order. A text ends before its first stop string, and is not stripped.
One that its model did not finish is a `CutOff`, and one that a server would not give is a `Declined`.
"""

import functools
import hashlib
import inspect
import itertools
import json
import os
import re
import sqlite3
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, TypeAlias

import torch

from textenv.config.keys import redact
from textenv.core.batching import batched, map_by_length
from textenv.core.event_loop import wait_for
from textenv.core.prompt_format import PromptFormat
from textenv.core.stop_rules import StopRules, cut_at_stop
from textenv.data import Prompt
from textenv.errors import InputError, ScorerError, require, require_count
from textenv.lm.load.dtypes import WeightDtype
from textenv.lm.loading import ModelSource, TokenizerSource, stop_ids_of
from textenv.lm.model import LanguageModel
from textenv.sampling import LocalSampler, Sampling
from textenv.sampling.http import Client, RemoteError, RequestOptions
from textenv.sampling.protocol import complete
from textenv.scorers.text import MODEL_LOCK
from textenv.scorers.weighted import accepted

TextGenerator: TypeAlias = Callable[..., Sequence[str]]

# OpenAI refuses more stop strings. The others are applied to the reply.
MAX_REMOTE_STOPS = 4
# A failure or a kill loses at most this many answers.
CACHE_CHUNK = 128
_UNFINISHED = ("length", "abort", "error")
# The error codes with which OpenAI and Azure refuse what a prompt says.
_FILTERED = re.compile(r'"code": *"(content_filter|content_policy_violation|invalid_prompt)"')
# How OpenAI's reasoning models refuse a field.
_UNSUPPORTED = re.compile(r"HTTP 400.*Unsupported (?:parameter|value): \W*(max_tokens|temperature|stop)\b")


class CutOff(str):
    """A text that ends where its tokens ran out, or where the server broke it off."""


class Declined(str):
    """The empty text of a reply with no answer: a refusal, a filtered reply, a tool call, or no choice at all."""


class OutOfTokens(ScorerError):
    """The budget ended before there was an answer."""


class Writer:
    """The base of our own writers, which leaves the checks and the stop strings to `write`."""

    def __call__(
        self, prompts: Sequence[str], max_new_tokens: int = 150, stop: Sequence[str] = ()
    ) -> list[str]:
        return write(self._write, prompts, max_new_tokens, stop)

    def _write(self, prompts: Sequence[str], max_new_tokens: int, stop: Sequence[str]) -> list[str]:
        """Answers each of these distinct prompts."""
        raise NotImplementedError


@dataclass(eq=False, repr=False)
class Endpoint(RequestOptions, Writer):
    """A model behind an OpenAI-compatible server.

    :param url: the base URL, such as http://127.0.0.1:8000/v1
    :param model: the server's name for the model
    :param api_key_env: the environment variable that holds the key. With none, no key is sent.
    :param chat: send each prompt as a user's message to /chat/completions, or else as it is to /completions
    :param extra_body: more fields for each request. A None removes one of ours, such as `temperature`.
    """

    url: str
    model: str
    api_key_env: str | None = None
    chat: bool = True
    _: KW_ONLY
    extra_body: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.model, "An endpoint needs the server's name for the model.")
        base, mark, query = self.url.partition("?")
        base = base.rstrip("/")
        require(not base.endswith("/completions"), "Give the base url, which often ends in /v1.")
        route = "chat/completions" if self.chat else "completions"
        self.client = Client(f"{base}/{route}{mark}{query}", self, self.api_key_env)
        self._unsupported: set[str] = set()

    @property
    def identity(self) -> str:
        return json.dumps([redact(self.client.url), self.model, self.extra_body or {}], sort_keys=True)

    def __repr__(self) -> str:
        return f"Endpoint({self.client.public_url!r}, {self.model!r})"

    def _write(self, prompts: Sequence[str], max_new_tokens: int, stop: Sequence[str]) -> list[str]:
        """Sends the prompts. A field that the server calls unsupported is left out from then on."""
        bodies = [json.dumps(self._body(prompt, max_new_tokens, stop)) for prompt in prompts]
        try:
            replies = self.client.post_all(bodies, "choices", self._text, lambda e: _FILTERED.search(e.body))
        except RemoteError as error:
            found = _UNSUPPORTED.search(str(error))
            if not found or found[1] in {*self._unsupported, *(self.extra_body or ())}:
                raise
            self._unsupported.add(found[1])
            if found[1] == "temperature":
                warnings.warn(f"{self!r} refuses a temperature of 0, so its answers vary.", stacklevel=3)
            return self._write(prompts, max_new_tokens, stop)
        if replies and all(isinstance(text, CutOff) and not text.strip() for text in replies):
            raise OutOfTokens(f"{self!r} was cut off: all {max_new_tokens} tokens went by with no answer.")
        return [Declined() if isinstance(reply, RemoteError) else reply for reply in replies]

    def _text(self, choices: list[dict[str, Any]]) -> str:
        if not choices or choices[0].get("finish_reason") == "content_filter":
            return Declined()
        message = choices[0]["message"] if self.chat else {"content": choices[0]["text"]}
        content = message.get("content")
        if isinstance(content, list):
            texts = [part["text"] for part in content if part["type"] == "text"]
            content = "".join(texts) if texts else None
        if choices[0].get("finish_reason") in _UNFINISHED and not message.get("refusal"):
            return CutOff(content or "")
        if content is None or message.get("refusal") or (message.get("tool_calls") and not content):
            return Declined()
        if not isinstance(content, str):
            raise ValueError
        return content

    def _body(self, prompt: str, max_new_tokens: int, stop: Sequence[str]) -> dict[str, Any]:
        extra = dict.fromkeys(self._unsupported) | dict(self.extra_body or {})
        is_renamed = "max_tokens" in self._unsupported or extra.get("max_completion_tokens")
        body = {
            "model": self.model,
            **({"messages": [{"role": "user", "content": prompt}]} if self.chat else {"prompt": prompt}),
            "max_completion_tokens" if is_renamed else "max_tokens": max_new_tokens,
            "temperature": 0,
            "stop": list(stop[:MAX_REMOTE_STOPS]) or None,
        }
        return {name: value for name, value in (body | extra).items() if value is not None}


class _MarkingRules(StopRules):
    def text(self, completion: Sequence[int], is_continued: bool = False) -> str:
        text = super().text(completion, is_continued)
        return CutOff(text) if self.finish_reason(completion, is_continued) == "length" else text


class LocalModel(Writer):
    """A causal or encoder-decoder Hugging Face model. Its own generation settings play no part.

    :param model: a hub name, a folder or a loaded model, whose weights must then stay as they are
    :param batch_size: prompts decoded together
    :param device: "auto" is the accelerator, if there is one
    :param chat: put each prompt through the tokenizer's chat template, as a user's message
    :param weights: "bf16" or "nf4" holds the model in less memory, and runs all but its head in bf16
    """

    def __init__(
        self,
        model: ModelSource,
        tokenizer: TokenizerSource | None = None,
        batch_size: int = 16,
        device: str = "auto",
        *,
        chat: bool = False,
        weights: WeightDtype = "fp32",
    ) -> None:
        require_count(batch_size=batch_size)
        self.lm = LanguageModel.for_reading(model, tokenizer, device, weights)
        self.model = self.lm.model
        self.tokenizer = self.lm.tokenizer
        require(self.tokenizer.chat_template or not chat, "chat needs a tokenizer with a chat template.")
        self.batch_size = batch_size
        self.chat = chat
        self._format = PromptFormat(self.tokenizer, chat, is_encoder_decoder=self.lm.is_encoder_decoder)
        self._stop_ids = frozenset(stop_ids_of(self.model, self.tokenizer))

    @functools.cached_property
    def identity(self) -> str:
        """A hash of the content, since a folder can be written again and a loaded model may have no name."""
        template = self.tokenizer.chat_template if self.chat else None
        settings = [sorted(self.tokenizer.get_vocab().items()), self.tokenizer("a")["input_ids"], template]
        digest = hashlib.sha256(json.dumps([*settings, sorted(self._stop_ids), self.lm.prefix]).encode())
        for weight in self.model.parameters():
            digest.update(weight.detach().cpu().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def _write(self, prompts: Sequence[str], max_new_tokens: int, stop: Sequence[str]) -> list[str]:
        rules = _MarkingRules(self.tokenizer, max_new_tokens, self._stop_ids, tuple(stop))
        wrapped = [self._format.as_chat(Prompt(prompt, origin="the writer's batch")) for prompt in prompts]
        with MODEL_LOCK:
            encoded = self._format.encode(wrapped)
            room, longest = self.lm.room_for_prompt(max_new_tokens), max(map(len, encoded), default=0)
            require(longest <= room, f"A prompt has {longest} tokens, but the writer has room for {room}.")
            sampler = LocalSampler(self.lm, Sampling(), self._stop_ids, deterministic=True)
            return map_by_length(lambda batch: complete(sampler, batch, rules), encoded, self.batch_size)


class Cached(Writer):
    """Keeps a writer's answers in a SQLite file, which processes may share and which survives a kill.

    An answer is found by the writer's identity, `max_new_tokens`, `stop` and the whole prompt. An empty one is not
    kept, since it is most often a passing fault.

    :param writer: an `Endpoint`, a `LocalModel`, or a function from a list of prompts to a list of texts
    :param name: part of the identity; change it when the writer changes unseen. A lambda, a closure or an
        object of your own needs one. Another function is known by its source.
    """

    def __init__(self, writer: TextGenerator, path: str | os.PathLike[str], name: str | None = None) -> None:
        require(callable(writer), f"A writer is an Endpoint, a LocalModel or a function, not {writer!r:.80}.")
        own = getattr(writer, "identity", None) or (None if name else _source_of(writer))
        require(own or name, "The cache cannot tell this writer from others. Name it, with name='my-model'.")
        self.writer = writer
        self.path = Path(path).expanduser().absolute()
        self.identity = json.dumps([own, name])
        # An answer that fails this test is neither stored nor read.
        self.keep: Callable[[str], object] = str.strip
        with self._database() as database:
            database.execute("CREATE TABLE IF NOT EXISTS answers (key BLOB PRIMARY KEY, text TEXT NOT NULL)")

    def _write(self, prompts: Sequence[str], max_new_tokens: int, stop: Sequence[str]) -> list[str]:
        def key(prompt: str, kind: type[str]) -> bytes:
            parts = [self.identity, max_new_tokens, stop, prompt, *(["cut off"] if kind is CutOff else [])]
            return hashlib.sha256(json.dumps(parts).encode()).digest()

        known: dict[str, str] = {}
        kinds: list[type[str]] = [CutOff, str]
        query = "SELECT text FROM answers WHERE key = ?"
        with self._database() as database:
            for prompt, kind in itertools.product(prompts, kinds):
                for (stored,) in database.execute(query, [key(prompt, kind)]):
                    if self.keep(text := kind(json.loads(stored))):
                        known[prompt] = text
        for chunk in batched([prompt for prompt in prompts if prompt not in known], CACHE_CHUNK):
            new = dict(zip(chunk, write(self.writer, chunk, max_new_tokens, stop), strict=True))
            kept = [(prompt, text) for prompt, text in new.items() if self.keep(text)]
            # As JSON, because SQLite refuses half of a surrogate pair.
            rows = [(key(prompt, type(text)), json.dumps(text)) for prompt, text in kept]
            with self._database() as database:
                database.executemany("INSERT OR REPLACE INTO answers VALUES (?, ?)", rows)
            known |= new
        return [known[prompt] for prompt in prompts]

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        """Opens one transaction. No connection is kept, so the cache can be forked and pickled."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=60)) as database, database:
                yield database
        except (sqlite3.Error, OSError) as error:
            raise InputError(f"Cannot use {self.path} as a cache: {error}.") from error


def write(
    writer: TextGenerator, prompts: Sequence[str], max_new_tokens: int = 150, stop: Sequence[str] = ()
) -> list[str]:
    """Asks any writer for each distinct prompt once, and cuts each text at its first stop string."""
    is_list = not isinstance(prompts, str) and all(isinstance(prompt, str) for prompt in prompts)
    require(is_list, "A writer takes a list of strings.")
    require_count(max_new_tokens=max_new_tokens)
    stop = (stop,) if isinstance(stop, str) else tuple(stop)
    require(all(stop), "stop holds an empty string.")
    distinct = list(dict.fromkeys(prompts))
    texts = dict(zip(distinct, ask(writer, distinct, max_new_tokens=max_new_tokens, stop=stop), strict=True))
    # A text with no stop string is left alone, so that a `CutOff` or `Declined` keeps its type.
    texts |= {key: cut_at_stop(text, stop) for key, text in texts.items() if any(s in text for s in stop)}
    return [texts[prompt] for prompt in prompts]


def ask(writer: TextGenerator, prompts: Sequence[str], **settings: Any) -> list[str]:
    """Calls a plain or async function with those of the settings that it takes, and checks its texts."""
    texts = writer(list(prompts), **{name: settings[name] for name in accepted(writer, settings)})
    if inspect.isawaitable(texts):
        [texts] = wait_for([texts])
    listed = isinstance(texts, list | tuple)
    if not (listed and len(texts) == len(prompts) and all(isinstance(text, str) for text in texts)):
        raise ScorerError(f"A writer must return one string for each prompt, not {texts!r:.80}.")
    return list(texts)


def _source_of(writer: TextGenerator) -> str | None:
    """Returns a function's source and defaults, or None where they do not say what the writer does."""
    if not inspect.isfunction(writer) or writer.__closure__ or writer.__name__ == "<lambda>":
        return None
    try:
        source = inspect.getsource(writer)
    except OSError:
        return None
    return f"{writer.__module__} {writer.__defaults__} {writer.__kwdefaults__} {source}"
