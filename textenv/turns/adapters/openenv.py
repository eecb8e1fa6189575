"""An OpenEnv server (https://github.com/meta-pytorch/OpenEnv), with one WebSocket session for each row.

OpenEnv's own client drops the server's reasons for refusing an action, which the model needs to hear.
"""

import contextlib
import functools
import json
from collections.abc import Callable
from typing import Any

import httpx2

from textenv.errors import InputError, require, require_choice
from textenv.turns.adapters.libraries import library

Fields = dict[str, Any]

# Every action or observation has these, and they are not part of the game.
_BOOKKEEPING = {"metadata", "reward", "done"}


def from_openenv(
    url: str,
    *,
    action: str | Callable[[str], Fields] | None = None,
    observation: str | Callable[[Fields], str | list[Fields]] | None = None,
    instructions: str = "",
    invalid_reward: float = -1.0,
    headers: dict[str, str] | None = None,
) -> Callable[[], "OpenEnvEnvironment"]:
    """Turns a running OpenEnv server into an `environment`.

    :param url: The server's address, such as `http://127.0.0.1:8000`.
    :param action: The action's field that takes the model's text, or a function from that text to the
        action's fields, which raises `ValueError` if there is no action in it. By default it is the only
        required field. If there are several, the model is asked for a JSON object.
    :param observation: The observation's field to show, or a function from its fields to text or messages.
        By default every field that has a value is shown.
    :param instructions: What the model is told before the first observation.
    :param invalid_reward: The reward of a turn that is no valid action.
    :param headers: Sent with every request, such as `Authorization`.
    """
    library("websockets.asyncio.client", "websockets", "from_openenv")
    url = url.strip().rstrip("/")
    url = "http" + url.removeprefix("ws") if url.startswith(("ws://", "wss://")) else url
    url = url if "://" in url else f"http://{url}"
    action_schema, observation_schema = _schemas(url, headers)
    fields = _own(action_schema["properties"])
    required = action_schema.get("required") or list(fields)
    if action is None and len(required) == 1:
        action = required[0]
    if isinstance(action, str):
        require_choice("action field", action, fields)
        others = [name for name in action_schema.get("required", []) if name != action]
        require(not others, f"The server's actions also need {others}. Pass a function as action=.")
        action = functools.partial(_one_field, action, _takes_text(fields[action]))
    elif action is None:
        action = _json_object
        request = f"Reply with a JSON object of this schema: {_json(action_schema | {'properties': fields})}"
        instructions = f"{instructions}\n\n{request}".strip()
    if isinstance(observation, str):
        require_choice("observation field", observation, _own(observation_schema["properties"]))
    if not callable(observation):
        observation = functools.partial(_shown, observation)
    return functools.partial(
        OpenEnvEnvironment, url, headers, action, set(fields), observation, instructions, invalid_reward
    )


class OpenEnvEnvironment:
    def __init__(
        self,
        url: str,
        headers: dict[str, str] | None,
        parse: Callable[[str], Fields],
        action_fields: set[str],
        show: Callable[[Fields], str | list[Fields]],
        instructions: str,
        invalid_reward: float,
    ) -> None:
        self.url = url
        self.headers = headers
        self.parse = parse
        self.action_fields = action_fields
        self.show = show
        self.instructions = instructions
        self.invalid_reward = invalid_reward
        self.socket: Any = None

    async def reset(
        self, *, seed: int | None = None, options: dict | None = None
    ) -> tuple[str | list[Fields], dict]:
        from websockets.asyncio.client import connect
        from websockets.protocol import State

        # A server may drop a session that is idle during a long update.
        if self.socket is None or self.socket.state is not State.OPEN:
            address = f"ws{self.url.removeprefix('http')}/ws"
            # No pings: a server that is busy with a slow step does not answer them.
            self.socket = await connect(
                address, additional_headers=self.headers, ping_interval=None, max_size=None
            )
        result = self._result(await self._ask("reset", (options or {}) | {"seed": seed}))
        opening = self.show(result["observation"])
        if isinstance(opening, str):
            opening = "\n\n".join(filter(None, [self.instructions, opening]))
        elif self.instructions:
            opening = [{"role": "system", "content": self.instructions}, *opening]
        return opening, result["observation"]

    async def step(self, text: str) -> tuple[str | list[Fields], float, bool, bool, dict]:
        try:
            action = self.parse(text)
        except ValueError as error:
            return self._invalid(str(error))
        response = await self._ask("step", action)
        faults = response["data"].get("errors", []) if response["type"] == "error" else []
        # The server reports an observation that it built wrongly in the same way, and that is no fault of the model.
        names = self.action_fields | action.keys()
        if faults and all(names.issuperset(fault["loc"][:1]) for fault in faults):
            return self._invalid("; ".join(map(_reason, faults)))
        result = self._result(response)
        reward = float(result.get("reward") or 0)
        return self.show(result["observation"]), reward, bool(result["done"]), False, result["observation"]

    async def close(self) -> None:
        if self.socket is not None:
            await self.socket.close()

    def _invalid(self, reason: str) -> tuple[str, float, bool, bool, dict]:
        return f"That is not a valid action. {reason}", self.invalid_reward, False, False, {}

    async def _ask(self, kind: str, data: Fields) -> Fields:
        from websockets.exceptions import ConnectionClosed

        message = json.dumps({"type": kind, "data": data}, default=str)
        try:
            # A server that refuses the session says why and hangs up, so there may still be an answer to read.
            with contextlib.suppress(ConnectionClosed):
                await self.socket.send(message)
            return json.loads(await self.socket.recv())
        except BaseException:
            # After a timeout, the late answer would be taken for that of the next request.
            self.socket.transport.abort()
            self.socket = None
            raise

    def _result(self, response: Fields) -> Fields:
        data = response["data"]
        if response["type"] != "error":
            return data
        require(
            data.get("code") != "CAPACITY_REACHED",
            f"The OpenEnv server at {self.url} allows {data.get('max_sessions')} sessions, and every row of the "
            "training, validation and evaluation envs needs one. Raise max_concurrent_envs in its create_app.",
        )
        reasons = [data.get("message"), *map(_reason, data.get("errors", []))]
        raise RuntimeError(f"The OpenEnv server at {self.url} failed: {'; '.join(reasons)}")


def _schemas(url: str, headers: dict[str, str] | None) -> tuple[Fields, Fields]:
    try:
        schemas = httpx2.get(f"{url}/schema", headers=headers, timeout=30).raise_for_status().json()
        return schemas["action"], schemas["observation"]
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, KeyError) as error:
        raise InputError(f"No OpenEnv server gave its schema at {url}/schema: {error!r}") from error


def _own(fields: Fields) -> Fields:
    return {name: value for name, value in fields.items() if name not in _BOOKKEEPING}


def _takes_text(schema: Fields) -> bool:
    return any(choice.get("type") == "string" for choice in schema.get("anyOf", [schema]))


def _one_field(name: str, takes_text: bool, text: str) -> Fields:
    if not takes_text:
        # Text that is not JSON is sent as it is, and the server says what it wanted.
        with contextlib.suppress(ValueError, RecursionError):
            return {name: json.loads(text)}
    return {name: text.strip()}


def _json_object(text: str) -> Fields:
    """Words and code fences around the object are left out."""
    try:
        return json.JSONDecoder().raw_decode(text, text.index("{"))[0]
    except (ValueError, RecursionError):
        raise ValueError("Reply with a JSON object.") from None


def _shown(name: str | None, observation: Fields) -> str:
    fields = _own(observation) if name is None else {name: observation[name]}
    texts = {
        key: value if isinstance(value, str) else _json(value)
        for key, value in fields.items()
        if value not in (None, "", [], {})
    }
    if len(fields) == 1:
        return "".join(texts.values())
    return "\n".join(f"{key}: {text}" for key, text in texts.items())


def _reason(fault: Fields) -> str:
    return f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}"


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
