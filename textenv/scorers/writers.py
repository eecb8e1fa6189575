"""Frozen models that write text for a scorer: `writer(prompts, max_new_tokens=150, stop=()) -> texts`.

A writer is greedy and keeps the order. A text ends before its first stop string, and is not stripped.
"""

import functools
import hashlib
import inspect
import json
import os
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeAlias, cast

from textenv.core.batching import batched, map_by_length
from textenv.core.prompt_format import PromptFormat
from textenv.core.stop_rules import StopRules, cut_at_stop
from textenv.core.transcript import Ids
from textenv.data import Prompt
from textenv.errors import InputError, ScorerError, require, require_count
from textenv.lm.loading import ModelSource, TokenizerSource, is_name, stop_ids_of
from textenv.lm.model import LanguageModel
from textenv.sampling import LocalSampler, Sampling
from textenv.sampling.http import Client
from textenv.sampling.protocol import complete

TextGenerator: TypeAlias = Callable[..., Sequence[str]]

# OpenAI refuses more stop strings. The others are applied to the reply.
MAX_REMOTE_STOPS = 4
# A failure or a kill loses at most this many answers.
CACHE_CHUNK = 128


class Endpoint:
    """A model behind an OpenAI-compatible server.

    :param url: the base URL, such as http://127.0.0.1:8000/v1
    :param model: the server's name for the model
    :param api_key_env: the environment variable that holds the key. With none, no key is sent.
    :param api_key_header: a header that takes the bare key, in place of `Authorization: Bearer`
    :param chat: send each prompt as a user's message to /chat/completions, or else as it is to /completions
    :param extra_body: more fields for each request. A None removes one of ours, such as `temperature`.
    :param requests_per_second: the rate limit, or None
    :param concurrency: requests under way at once
    :param timeout: seconds for one request
    :param retries: further tries after a 429, a 5xx, a timeout or a lost connection
    """

    def __init__(
        self,
        url: str,
        model: str,
        api_key_env: str | None = None,
        chat: bool = True,
        *,
        api_key_header: str | None = None,
        extra_body: Mapping[str, Any] | None = None,
        requests_per_second: float | None = None,
        concurrency: int = 8,
        timeout: float = 120.0,
        retries: int = 5,
    ) -> None:
        require(isinstance(url, str), "An endpoint needs a url, such as http://127.0.0.1:8000/v1.")
        require(isinstance(model, str) and model, "An endpoint needs the server's name for the model.")
        base, mark, query = url.partition("?")
        base = base.rstrip("/")
        is_base = not base.endswith("/completions")
        require(is_base, "Give the base url, without /completions: it often ends in /v1.")
        self.model_name = model
        self.chat = chat
        self.extra_body = dict(extra_body or {})
        self.client = Client(
            f"{base}{'/chat' if chat else ''}/completions{mark}{query}",
            api_key_env=api_key_env,
            api_key_header=api_key_header,
            requests_per_second=requests_per_second,
            concurrency=concurrency,
            timeout=timeout,
            retries=retries,
        )

    @property
    def identity(self) -> str:
        return json.dumps([self.client.url, self.model_name, self.extra_body], sort_keys=True)

    def __repr__(self) -> str:
        return f"Endpoint({self.client.where!r}, {self.model_name!r})"

    def __call__(
        self, prompts: Sequence[str], max_new_tokens: int = 150, stop: Sequence[str] = ()
    ) -> list[str]:
        stop = _checked_stops(prompts, max_new_tokens, stop)
        distinct = list(dict.fromkeys(prompts))
        bodies = [json.dumps(self._body(prompt, max_new_tokens, stop)) for prompt in distinct]
        path = "choices.0.message.content" if self.chat else "choices.0.text"
        texts = dict(zip(distinct, cast(list[str], self.client.post_all(bodies, path, _text)), strict=True))
        return [cut_at_stop(texts[prompt], stop) for prompt in prompts]

    def _body(self, prompt: str, max_new_tokens: int, stop: Sequence[str]) -> dict[str, Any]:
        body = {
            "model": self.model_name,
            **({"messages": [{"role": "user", "content": prompt}]} if self.chat else {"prompt": prompt}),
            "max_tokens": max_new_tokens,
            "temperature": 0,
            "stop": list(stop[:MAX_REMOTE_STOPS]) or None,
        }
        return {name: value for name, value in (body | self.extra_body).items() if value is not None}


class LocalModel:
    """A causal or encoder-decoder Hugging Face model. Its own generation settings play no part.

    :param model: a hub name, a folder or a loaded model, whose weights must then stay as they are
    :param batch_size: prompts decoded together
    :param chat: put each prompt through the tokenizer's chat template, as a user's message
    """

    def __init__(
        self,
        model: ModelSource,
        tokenizer: TokenizerSource | None = None,
        batch_size: int = 16,
        device: str = "auto",
        *,
        chat: bool = False,
    ) -> None:
        require_count(batch_size=batch_size)
        self.lm = LanguageModel(model, tokenizer, device)
        if is_name(model):  # Frozen weights are packed for decoding only once. A loaded model is not ours.
            self.lm.requires_grad_(False)
        self.model = self.lm.model
        self.tokenizer = self.lm.tokenizer
        if chat:
            require(self.tokenizer.chat_template, "chat is set, but the tokenizer has no chat template.")
        self.batch_size = batch_size
        self.chat = chat
        self._stop_ids = frozenset(stop_ids_of(self.model, self.tokenizer))

    @functools.cached_property
    def identity(self) -> str:
        """By content, since a folder can be written again and a loaded model may have no name."""
        template = self.tokenizer.chat_template if self.chat else None
        settings = [sorted(self.tokenizer.get_vocab().items()), self.tokenizer("a")["input_ids"], template]
        digest = hashlib.sha256(json.dumps([*settings, sorted(self._stop_ids), self.lm.prefix]).encode())
        for weight in self.model.parameters():
            digest.update(weight.detach().cpu().contiguous().numpy().data)
        return digest.hexdigest()

    def __call__(
        self, prompts: Sequence[str], max_new_tokens: int = 150, stop: Sequence[str] = ()
    ) -> list[str]:
        stop = _checked_stops(prompts, max_new_tokens, stop)
        rules = StopRules(self.tokenizer, max_new_tokens, self._stop_ids, stop)
        encoded = self._encode(prompts, rules)
        sampler = LocalSampler(self.lm, Sampling(), self._stop_ids, deterministic=True)
        distinct = list(dict.fromkeys(encoded))
        written = map_by_length(lambda batch: complete(sampler, batch, rules), distinct, self.batch_size)
        texts = dict(zip(distinct, written, strict=True))
        return [texts[ids] for ids in encoded]

    def _encode(self, prompts: Sequence[str], rules: StopRules) -> list[Ids]:
        origin = "position {} of the writer's batch"
        wrapped = [Prompt(prompt, origin=origin.format(row)) for row, prompt in enumerate(prompts)]
        prompt_format = PromptFormat(self.tokenizer, self.chat)
        encoded = prompt_format.encode([prompt_format.as_chat(prompt) for prompt in wrapped])
        room = self.lm.room_for_prompt(rules.max_new_tokens)
        for prompt, ids in zip(prompts, encoded, strict=True):
            require(
                len(ids) <= room,
                f"The writer's prompt that ends {prompt[-60:]!r} has {len(ids)} tokens, but beside "
                f"{rules.max_new_tokens} new ones the model has room for {room}.",
            )
        return encoded


class Cached:
    """Keeps a writer's answers in a SQLite file, which processes may share and which survives a kill.

    An answer is found by the writer's identity, `max_new_tokens`, `stop` and the whole prompt.

    :param writer: an `Endpoint`, a `LocalModel`, or a function from a list of prompts to a list of texts
    :param name: part of the identity; change it when the writer changes unseen. A lambda, a closure or an
        object of your own needs one. Another function is known by its source.
    """

    def __init__(self, writer: TextGenerator, path: str | os.PathLike[str], name: str | None = None) -> None:
        require(callable(writer), f"A writer is an Endpoint, a LocalModel or a function, not {writer!r:.80}.")
        own = getattr(writer, "identity", None) or (None if name else _source_of(writer))
        require(
            own or name,
            "The cache cannot tell this writer from another of its kind. "
            "Name it: Cached(writer, path, name='my-model-v1').",
        )
        self.writer = writer
        self.path = Path(path).expanduser().absolute()
        self.identity = json.dumps([own, name])
        with self._database() as database:
            database.execute("CREATE TABLE IF NOT EXISTS answers (key BLOB PRIMARY KEY, text TEXT NOT NULL)")

    def __call__(
        self, prompts: Sequence[str], max_new_tokens: int = 150, stop: Sequence[str] = ()
    ) -> list[str]:
        stop = _checked_stops(prompts, max_new_tokens, stop)
        settings = [self.identity, max_new_tokens, stop]
        keys = {each: hashlib.sha256(json.dumps([*settings, each]).encode()).digest() for each in prompts}
        known = self._read(keys)
        missing = [prompt for prompt in keys if prompt not in known]
        for chunk in batched(missing, CACHE_CHUNK):
            texts = write(self.writer, chunk, max_new_tokens, stop)
            # As JSON, because SQLite refuses half of a surrogate pair.
            rows = [(keys[prompt], json.dumps(text)) for prompt, text in zip(chunk, texts, strict=True)]
            with self._database() as database:
                database.executemany("INSERT OR IGNORE INTO answers VALUES (?, ?)", rows)
        # Read back, so that two processes which raced go on with the same answer.
        known |= self._read({prompt: keys[prompt] for prompt in missing})
        return [known[prompt] for prompt in prompts]

    def _read(self, keys: Mapping[str, bytes]) -> dict[str, str]:
        with self._database() as database:
            return {
                prompt: json.loads(text)
                for prompt, key in keys.items()
                for (text,) in database.execute("SELECT text FROM answers WHERE key = ?", [key]).fetchall()
            }

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        """One transaction. No connection is kept, so the cache can be forked and pickled."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=60)) as database, database:
                yield database
        except (sqlite3.Error, OSError) as error:
            raise InputError(f"Cannot use {self.path} as a cache: {error}.") from error


def write(
    writer: TextGenerator, prompts: Sequence[str], max_new_tokens: int = 150, stop: Sequence[str] = ()
) -> list[str]:
    """Calls any writer, a plain `f(prompts)` too: gives it the settings that it takes, and checks its texts."""
    stop = _checked_stops(prompts, max_new_tokens, stop)
    parameters = inspect.signature(writer).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    settings = {"max_new_tokens": max_new_tokens, "stop": stop}
    taken = {name: value for name, value in settings.items() if takes_all or name in parameters}
    texts = writer(list(prompts), **taken)
    listed = isinstance(texts, list | tuple)
    if not (listed and len(texts) == len(prompts) and all(isinstance(text, str) for text in texts)):
        raise ScorerError(
            f"The writer returned {texts!r:.80} for {len(prompts)} prompts. "
            "It must return a list with one string for each."
        )
    return [cut_at_stop(text, stop) for text in texts]


def _checked_stops(prompts: Sequence[str], max_new_tokens: int, stop: Sequence[str]) -> tuple[str, ...]:
    require(
        not isinstance(prompts, str) and all(isinstance(prompt, str) for prompt in prompts),
        "A writer takes a list of strings.",
    )
    require_count(max_new_tokens=max_new_tokens)
    stops = (stop,) if isinstance(stop, str) else tuple(stop)
    require(all(stops), "stop holds an empty string.")
    return stops


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError
    return value


def _source_of(writer: TextGenerator) -> str | None:
    """None where the source does not say what the writer does."""
    if not inspect.isfunction(writer) or writer.__closure__ or writer.__name__ == "<lambda>":
        return None
    try:
        source = inspect.getsource(writer)
    except OSError:
        return None
    return f"{writer.__module__} {writer.__defaults__} {writer.__kwdefaults__} {source}"
