"""The settings of a vLLM server, and the requests that it answers."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from textenv.core.transcript import Ids
from textenv.errors import EngineError, require, require_positive
from textenv.sampling.http import Client, RemoteError

Value = TypeVar("Value")

_COMPLETIONS = "/v1/completions"
_LOAD_ADAPTER = "/v1/load_lora_adapter"
_RELOAD = "/collective_rpc"
# For a 404: vLLM offers these requests only when it is told to.
_NOT_FOUND = {
    _COMPLETIONS: "If the server was restarted, it has lost the published weights. Resume the run.",
    _LOAD_ADAPTER: "Start vLLM with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, "
    "and set engine.folder to a folder that it can read.",
    _RELOAD: "To load whole models, start vLLM with VLLM_SERVER_DEV_MODE=1.",
}


class Completion(NamedTuple):
    tokens: list[int]
    log_probs: list[float]


@dataclass(frozen=True)
class VLLM:
    """A vLLM server that samples an agent's rollouts. Nothing is sent to it before the first rollout.

    :param url: such as http://127.0.0.1:8000
    :param folder: new weights are written here, and the server reads them by the same path.
        By default, the system's temporary folder.
    :param max_gap: the run stops if the engine's log-probs and the learner's, for the same weights, differ by
        more than this many nats a token on average
    :param max_ratio: a token's loss is weighted by the learner's probability over the engine's, up to this
    :param timeout: seconds for one request, with its wait in the server's queue
    :param retries: further tries of a request that failed or timed out
    :param concurrency: requests under way at once
    :param api_key_env: the environment variable that holds the server's key
    """

    url: str
    folder: str | None = None
    max_gap: float = 0.1
    max_ratio: float = 2.0
    timeout: float = 600.0
    retries: int = 2
    concurrency: int = 256
    api_key_env: str | None = None

    def __post_init__(self) -> None:
        require(isinstance(self.url, str), "Set engine.url, such as http://127.0.0.1:8000.")
        require("?" not in self.url, "engine.url takes no query. Write it like http://127.0.0.1:8000.")
        require_positive(**{"engine.max_gap": self.max_gap})
        require(self.max_ratio >= 1, f"engine.max_ratio must be at least 1, not {self.max_ratio}.")
        self._client("")

    def complete(self, requests: Sequence[Mapping[str, Any]]) -> list[list[Completion]]:
        """The `n` completions of each request."""
        bodies = [{**request, "logprobs": 0, "return_token_ids": True} for request in requests]
        found = self._post(_COMPLETIONS, bodies, "choices", _completions)
        for request, completions in zip(requests, found, strict=True):
            if len(completions) != request["n"]:
                raise EngineError(f"The engine gave {len(completions)} completions for n={request['n']}.")
        return found

    def score(self, ids: Ids, adapter: str | None) -> np.ndarray:
        """The log-prob of each token after the first, before temperature or any other setting."""

        def read(places: list[dict[str, Any]]) -> np.ndarray:
            pairs = zip(ids[1:], places[1:], strict=True)
            return np.array([float(place[str(token)]["logprob"]) for token, place in pairs])

        body = {"model": adapter, "prompt": ids, "max_tokens": 1, "prompt_logprobs": 0}
        return self._post(_COMPLETIONS, [body], "choices.0.prompt_logprobs", read)[0]

    def load_adapter(self, name: str, folder: Path) -> None:
        self._post(_LOAD_ADAPTER, [{"lora_name": name, "lora_path": str(folder)}], None, str)

    def unload_adapter(self, name: str) -> None:
        self._post("/v1/unload_lora_adapter", [{"lora_name": name}], None, str)

    def load_model(self, folder: Path) -> None:
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        self._post(_RELOAD, [body], None, str)
        if self._post("/reset_prefix_cache", [{}], "success", bool) != [True]:
            raise EngineError(
                "The engine could not clear its prefix cache, which holds the work of old weights. "
                "It is busy with other requests, and a run that trains whole models needs it to itself."
            )

    def _post(
        self,
        route: str,
        bodies: Sequence[Mapping[str, Any]],
        path: str | None,
        convert: Callable[[Any], Value],
    ) -> list[Value]:
        try:
            return cast(list[Value], self._client(route).post_all([*map(json.dumps, bodies)], path, convert))
        except RemoteError as error:
            advice = _NOT_FOUND.get(route, "") if error.status == 404 else ""
            if route == _RELOAD and error.status == 500:
                advice = "Check that it serves the same architecture, and can read engine.folder."
            raise EngineError(f"The engine failed. {error} {advice}".rstrip()) from None

    def _client(self, route: str) -> Client:
        return Client(
            # OpenAI's clients take the URL with this ending, so people often have it.
            self.url.rstrip("/").removesuffix("/v1") + route,
            api_key_env=self.api_key_env,
            api_key_header=None,
            requests_per_second=None,
            concurrency=self.concurrency,
            timeout=self.timeout,
            retries=self.retries,
        )


def _completions(choices: list[dict[str, Any]]) -> list[Completion]:
    completions = []
    for choice in sorted(choices, key=lambda choice: choice["index"]):
        tokens = [int(token) for token in choice["token_ids"]]
        log_probs = [float(each) for each in choice["logprobs"]["token_logprobs"]]
        if not tokens or len(tokens) != len(log_probs) or not all(map(math.isfinite, log_probs)):
            raise ValueError("A completion needs tokens, and a log-prob for each.")
        completions.append(Completion(tokens, log_probs))
    return completions
