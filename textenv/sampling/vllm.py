"""A vLLM server: its settings, the requests that it answers, and how it gets new weights."""

import itertools
import json
import math
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from textenv import distributed
from textenv.config.options import Group, option
from textenv.core.transcript import Ids
from textenv.errors import EngineError, require
from textenv.lm import adapters
from textenv.lm.export.adapter import write_adapter
from textenv.lm.export.model import write_model
from textenv.lm.load.deferred import quietly
from textenv.lm.load.dtypes import DTYPES, dtype_to_load
from textenv.lm.network import Network
from textenv.sampling.http import Client, RemoteError, RequestOptions

# Each token, with its log-prob.
Completion = list[tuple[int, float]]

_COMPLETIONS = "/v1/completions"
_LOAD_ADAPTER = "/v1/load_lora_adapter"
_RELOAD = "/collective_rpc"
# By route and status. vLLM offers some routes only when it is told to.
_ADVICE: dict[tuple[str, int | None], str] = {
    (_COMPLETIONS, 404): "If the server was restarted, it has lost the published weights. Resume the run.",
    (_LOAD_ADAPTER, 404): "Start vLLM with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, "
    "and set engine.folder to a folder that it can read.",
    (_RELOAD, 404): "To load whole models, start vLLM with VLLM_SERVER_DEV_MODE=1.",
    (_RELOAD, 500): "Check that it serves the same architecture, and can read engine.folder. "
    "Then restart it, since a failed load leaves it with no weights.",
}


@dataclass(frozen=True)
class VLLM(Group):
    """A vLLM server that samples an agent's rollouts. Nothing is sent to it before the first rollout.

    :param url: such as http://127.0.0.1:8000
    :param folder: new weights are written here, and the server reads them by the same path.
        By default, the system's temporary folder.
    :param max_gap: the run stops if the engine's log-probs and the learner's, for the same weights, differ by
        more than this many nats a token on average
    :param max_ratio: a token's loss is weighted by the learner's probability over the engine's, up to this
    :param timeout: the most seconds that may pass with no request answered
    :param retries: further tries of a request that failed or timed out
    :param concurrency: requests under way at once
    :param api_key_env: the environment variable that holds the server's key
    :param dtype: the server's own, in which whole models are then written. By default it is the learner's, so
        "bf16" halves what an fp32 learner writes before each rollout.
    """

    url: str = field(repr=False)  # It may hold a password.
    folder: str | None = None
    max_gap: float = option(0.1, gt=0)
    max_ratio: float = option(2.0, ge=1)
    timeout: float = 600.0
    retries: int = 2
    concurrency: int = 256
    api_key_env: str | None = None
    dtype: Literal["fp32", "bf16", "fp16"] | None = None

    def __post_init__(self) -> None:
        if self.folder:  # The user's code may change the working directory.
            object.__setattr__(self, "folder", str(Path(self.folder).expanduser().resolve()))
        super().__post_init__()
        require("?" not in self.url, "engine.url takes no query. Write it like http://127.0.0.1:8000.")
        self.client("")

    def client(self, route: str) -> Client:
        # OpenAI's clients take the URL with this ending, so people often have it.
        url = self.url.rstrip("/").removesuffix("/v1") + route
        options = RequestOptions(concurrency=self.concurrency, timeout=self.timeout, retries=self.retries)
        return Client(url, options, self.api_key_env, is_queued=True)


class Server:
    """Samples from the weights that were last published, through files that both sides can read.

    Each adapter gets a new name. The server keys its prefix cache by that name, and refuses one that it does
    not have, so it cannot answer from an earlier adapter.
    """

    def __init__(self, options: VLLM) -> None:
        self.options = options
        # The name to sample from. None is the server's own model.
        self._adapter: str | None = None
        self._remove_files: Callable[[], object] = lambda: None

    def complete(self, requests: Sequence[Mapping[str, Any]], vocab_size: int) -> list[Completion]:
        """Returns each request's `n` completions in turn, cut at the first id that is a spare row of the head."""

        def read(choice: dict[str, Any]) -> Completion:
            if choice.get("finish_reason") in ("abort", "error") and not choice.get("token_ids"):
                return []  # The sampler asks again.
            pairs = list(zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True))
            if not all(math.isfinite(log_prob) for _, log_prob in pairs):
                raise ValueError("A completion needs a log-prob for each token.")
            return list(itertools.takewhile(lambda pair: pair[0] < vocab_size, pairs))

        def read_all(choices: list[dict[str, Any]]) -> list[Completion]:
            return list(map(read, sorted(choices, key=lambda choice: choice["index"])))

        shared = {"model": self._adapter, "logprobs": 0, "return_token_ids": True}
        found = self._post(_COMPLETIONS, [{**each, **shared} for each in requests], "choices", read_all)
        for request, completions in zip(requests, found, strict=True):
            if len(completions) != request["n"]:
                raise EngineError(f"The engine gave {len(completions)} completions for n={request['n']}.")
        return list(itertools.chain(*found))

    def score(self, ids: Ids) -> np.ndarray:
        """Returns the log-prob of each token after the first, before temperature or any other setting."""

        def read(places: list[dict[str, Any]]) -> np.ndarray:
            pairs = zip(ids[1:], places[1:], strict=True)
            return np.array([float(place[str(token)]["logprob"]) for token, place in pairs])

        body = {"model": self._adapter, "prompt": ids, "max_tokens": 1, "prompt_logprobs": 0}
        return self._post(_COMPLETIONS, [body], "choices.0.prompt_logprobs", read)[0]

    def max_model_len(self) -> float:
        """Returns the server's context, or infinity behind a gateway that passes on only what sampling needs."""
        return self._try("/tokenize", {"prompt": "a"}, "max_model_len", int) or math.inf

    def publish(self, network: Network, version: int) -> None:
        """Replaces the published weights. Every process must call it."""
        self.withdraw()
        self._adapter = distributed.broadcast(
            self._send(network, version) if distributed.rank() == 0 else None
        )

    def withdraw(self) -> None:
        """Removes the files, and the server's entry for an adapter."""
        if self._adapter and distributed.rank() == 0:
            self._try("/v1/unload_lora_adapter", {"lora_name": self._adapter}, None, str)
        self._adapter = None
        self._remove_files()

    def _send(self, network: Network, version: int) -> str | None:
        """Has the server load a plain adapter, whose name it returns, or else the whole model."""
        parent = Path(self.options.folder or tempfile.gettempdir())
        parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"textenv-{version}-", dir=parent))
        self._remove_files = weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        is_adapter = network.has_adapter and adapters.is_plain_lora(network.adapted, network.stacks)
        if is_adapter:
            write_adapter(network.meta_copy().adapted, folder)
        else:
            dtype = DTYPES[self.options.dtype] if self.options.dtype else dtype_to_load(network.weights)
            with quietly(), network.writing_to(folder, dtype) as written:
                write_model(written.plain_model(dtype=dtype), folder, dtype=dtype)
        if self.options.folder:  # The server may be another user, as it is in a container.
            for path in (folder, *folder.iterdir()):
                path.chmod(parent.stat().st_mode & (0o755 if path.is_dir() else 0o644))
        if is_adapter:
            self._post(_LOAD_ADAPTER, [{"lora_name": folder.name, "lora_path": str(folder)}])
            return folder.name
        self._post(_RELOAD, [{"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}])
        if self._post("/reset_prefix_cache", [{}], "success", bool) != [True]:
            raise EngineError(
                "The engine could not clear its prefix cache. A whole model needs its own server."
            )
        return None

    def _post(
        self, route: str, bodies: Sequence[Any], path: str | None = None, convert: Callable[[Any], Any] = str
    ) -> list[Any]:
        """Sends each body, and converts the value at `path` of its reply."""
        try:
            return self.options.client(route).post_all([*map(json.dumps, bodies)], path, convert)
        except RemoteError as error:
            advice = _ADVICE.get((route, error.status), "")
            raise EngineError(f"The engine failed. {error} {advice}".rstrip()) from None

    def _try(self, route: str, body: object, path: str | None, convert: Callable[[Any], Any]) -> Any:
        """Sends a request that the run can do without. Returns None unless it succeeds soon."""
        impatient = replace(self.options, retries=0, timeout=min(self.options.timeout, 5))
        with suppress(RemoteError):
            return impatient.client(route).post_all([json.dumps(body)], path, convert)[0]
