"""The tools of a Model Context Protocol server (https://modelcontextprotocol.io)."""

import asyncio
import atexit
import functools
import json
import os
import shlex
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import anyio

from textenv.config.keys import find_keys, hide, public_url, redact, unlogged
from textenv.core.event_loop import wait_for
from textenv.core.extras import import_extra
from textenv.errors import EnvironmentFailure, InputError, require, require_choice, require_positive
from textenv.turns.returned import TextWithImages
from textenv.turns.tools import Tool

# If every row started its server at once, all might miss `start_timeout`.
_MAX_STARTING = 8
# mcp's client gives an HTTP error, such as a gateway's 502, as a protocol error with this message.
_HTTP_ERROR = "Server returned an error response"


class MCPToolError(RuntimeError):
    """The server works, and said that a call failed."""


def mcp_tools(
    server: object,
    *,
    only: Sequence[str] | None = None,
    shared: bool = False,
    start_timeout: float = 60.0,
    **kwargs: Any,
) -> list[Tool]:
    """Returns the tools of an MCP server, to pass as `tools`.

    :param server: A URL, a command (as text, a list of words or `StdioServerParameters`), or an
        `MCPServer` to run in this process.
    :param only: The names of the tools to offer. By default, all of them.
    :param shared: All episodes use one session, which is faster, and right for tools with no state.
        By default each episode that calls a tool gets its own session, and so its own run of a command.
    :param start_timeout: The seconds that the server may take to start and answer.
    :param kwargs: Passed to `mcp.Client`, such as `auth`.
    """
    require_positive(start_timeout=start_timeout)
    require(not isinstance(only, str), f"only must be a list of names, not the text {only!r}.")
    source = Server(_parse_server(server), shared, start_timeout, kwargs)
    [listed] = wait_for([Session(source).list_tools()])
    require(listed, f"The MCP server {source} has no tools.")
    for name in only or ():
        require_choice("MCP tool", name, listed)
    return [
        Tool(functools.partial(source.call, name), _schema(listed[name]), source.close, source.session)
        for name in (listed if only is None else only)
    ]


class Server:
    """How to reach a server. It holds the shared session, which also serves calls made outside any episode."""

    def __init__(self, target: Any, shared: bool, start_timeout: float, kwargs: dict[str, Any]) -> None:
        self.target = target
        self.shared = shared
        self.start_timeout = start_timeout
        self.kwargs = kwargs
        self.starting = asyncio.Semaphore(_MAX_STARTING)
        is_command = isinstance(target, _mcp().StdioServerParameters)
        settings = [target.args, target.env] if is_command else [target]
        self.keys = find_keys([*settings, getattr(kwargs.get("auth"), "__dict__", None)])
        self._session = Session(self, is_shared=True)

    def __reduce__(self) -> tuple:
        return Server, (self.target, self.shared, self.start_timeout, self.kwargs)

    def __deepcopy__(self, memo: dict) -> "Server":
        """Gymnasium copies an env's arguments, and the copy must close the server that is running."""
        return self

    def __repr__(self) -> str:
        if isinstance(self.target, _mcp().StdioServerParameters):  # Any other argument may be a key.
            return repr(shlex.join([self.target.command, *filter(os.path.exists, self.target.args)]))
        return repr(public_url(self.target) if isinstance(self.target, str) else self.target.name)

    def session(self) -> "Session":
        return self._session if self.shared else Session(self)

    async def call(self, name: str, /, **arguments: object) -> object:
        await self._session.ready()
        return await self._session.call(name, arguments)

    def close(self) -> None:
        """Ends the shared session, and returns once a server that we started for it has ended."""
        wait_for([self._session.disconnect()])


class Session:
    """A connection, which opens when it is first needed, and again after it has been closed or lost."""

    def __init__(self, server: Server, is_shared: bool = False) -> None:
        self.server = server
        self.is_shared = is_shared
        self._client: Any = None
        self._task: asyncio.Task[None] | None = None
        self._lock = asyncio.Lock()
        self._callers: list[Any] = []

    async def ready(self) -> None:
        """Connects if need be. After a call that timed out, it checks that the server still answers."""
        async with self._lock:
            # A cancelled call may still be unwinding, so it cannot report that itself.
            has_timed_out = any(task.cancelling() for task in self._callers)
            self._callers = [task for task in self._callers if not (task.done() or task.cancelling())]
            if self._client is None:
                await self.disconnect()
                async with self.server.starting:
                    await self._connect()
            elif has_timed_out:
                await self._check_alive()

    async def list_tools(self) -> dict[str, Any]:
        """Returns the server's tools by name, and disconnects."""
        tools: dict[str, Any] = {}
        cursors = [None]
        await self.ready()
        try:
            while self._client.server_capabilities.tools is not None:
                page = await self._tool_page(cursors[-1])
                tools |= {tool.name: tool for tool in page.tools}
                if page.next_cursor in cursors:
                    break
                cursors.append(page.next_cursor)
        except Exception as error:
            raise self._failure("did not list its tools", error) from None
        finally:
            await self.disconnect()
        return tools

    async def call(self, name: str, arguments: dict[str, Any]) -> object:
        """Returns a tool's result. It raises `MCPToolError` only for a failure that the model may have caused."""
        mcp = _mcp()
        self._callers.append(asyncio.current_task())
        try:
            with unlogged():
                result = await self._client.call_tool(name, arguments)
        except Exception as error:
            is_lost = isinstance(error, mcp.ConnectionClosedError | mcp.SessionNotFoundError)
            if is_lost:
                self._client = None
            if is_lost or not isinstance(error, mcp.MCPError) or error.message == _HTTP_ERROR:
                raise self._failure(f"failed in {name}", error) from None
            # Some servers refuse bad arguments with a protocol error.
            await self._check_alive()
            raise MCPToolError(hide(error.message, self.server.keys)) from None
        text = "\n".join(map(_text, result.content))
        if not text and result.structured_content is not None:  # Not all servers repeat it as text.
            text = json.dumps(result.structured_content, ensure_ascii=False)
        if result.is_error:
            raise MCPToolError(hide(text, self.server.keys))
        shown = TextWithImages(hide(text, self.server.keys))
        shown.parts = [_image_part(block) or hide(_text(block), self.server.keys) for block in result.content]
        return shown if any(map(_image_part, result.content)) else str(shown)

    async def close(self) -> None:
        """Ends an episode's use of the session."""
        if not self.is_shared:
            await self.disconnect()

    async def disconnect(self) -> None:
        self._client = None
        if self._task is not None:
            self._scope.cancel()
            await asyncio.shield(self._task)

    async def _connect(self) -> None:
        settled = asyncio.Event()
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + self.server.start_timeout)
        self._error: Exception = TimeoutError()
        with unlogged():
            self._task = asyncio.create_task(self._hold_open(settled))
        await settled.wait()
        if self._client is None:
            raise self._failure("cannot be reached", self._error)

    async def _hold_open(self, settled: asyncio.Event) -> None:
        """One task enters and leaves the client, as its cancel scopes demand. Calls may come from any other."""
        mcp, target = _mcp(), self.server.target
        # A command has its own process group, so neither Ctrl-C nor our exit would reach it.
        at_exit = atexit.register(lambda: wait_for([self.disconnect()]))
        try:
            if isinstance(target, mcp.StdioServerParameters):
                # A notebook's `sys.stderr` is no file that a process can write to.
                target = mcp.stdio_client(target, errlog=sys.__stderr__)
            with self._scope:
                async with mcp.Client(target, **self.server.kwargs) as self._client:
                    self._scope.deadline = float("inf")
                    settled.set()
                    await anyio.sleep_forever()
        except Exception as error:
            self._error = error
        finally:
            self._client = None
            settled.set()
            atexit.unregister(at_exit)

    async def _tool_page(self, cursor: str | None = None) -> Any:
        with unlogged():
            async with asyncio.timeout(self.server.start_timeout):
                return await self._client.list_tools(cursor=cursor, cache_mode="bypass")

    async def _check_alive(self) -> None:
        try:
            await self._tool_page()
        except Exception as error:
            self._client = None
            raise self._failure("has stopped answering", error) from None

    def _failure(self, problem: str, error: Exception) -> EnvironmentFailure:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        reason = f"{type(error).__name__}: {error}"
        if isinstance(error, TimeoutError):
            reason = f"no answer within start_timeout={self.server.start_timeout} seconds"
        elif isinstance(self.server.target, str):
            reason = reason.replace(self.server.target, public_url(self.server.target))
        message = f"The MCP server {self.server} {problem}: {reason}"
        return EnvironmentFailure(redact(hide(message, self.server.keys)))


def _parse_server(server: object) -> object:
    mcp = _mcp()
    if isinstance(server, str):
        if server.strip().startswith(("http://", "https://")):
            return server.strip()
        try:
            server = shlex.split(server)
        except ValueError as error:
            raise InputError(f"Cannot read the command of the MCP server: {error}.") from None
    if isinstance(server, list | tuple):
        require(server, "The MCP server's command is empty.")
        command, *arguments = map(str, server)
        require("=" not in command, "A command cannot begin with NAME=value. Write: env NAME=value COMMAND")
        return mcp.StdioServerParameters(command=command, args=arguments)
    require(
        isinstance(server, mcp.StdioServerParameters | mcp.server.Server | mcp.server.MCPServer),
        f"mcp_tools takes a URL, a command or an mcp.server.MCPServer, not a {type(server).__name__}.",
    )
    return server


def _schema(tool: Any) -> dict[str, Any]:
    # Chat templates read `properties`, which a server may leave out for a tool with no arguments.
    parameters = tool.input_schema | {"properties": tool.input_schema.get("properties") or {}}
    function = {"name": tool.name, "description": (tool.description or "").strip(), "parameters": parameters}
    return {"type": "function", "function": function}


def _text(block: Any) -> str:
    """Returns a content block's text, or a note of what it holds."""
    part = block.resource if block.type == "resource" else block
    if hasattr(part, "text"):
        return part.text
    return f"[{block.type}: {getattr(part, 'uri', None) or part.mime_type}]"


def _image_part(block: Any) -> dict[str, str] | None:
    """Returns the image that a block holds. A link to one is never followed."""
    part = block.resource if block.type == "resource" else block
    data = getattr(part, "data", None) or getattr(part, "blob", None)
    is_image = data and (part.mime_type or "").startswith("image/")
    return {"type": "image", "image": f"data:image/*;base64,{data}"} if is_image else None


@functools.cache
def _mcp() -> ModuleType:
    import_extra("mcp.server.mcpserver", "'mcp>=2.4'", "mcp_tools")
    return import_extra("mcp", "mcp", "mcp_tools")
