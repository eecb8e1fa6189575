"""The tools of a Model Context Protocol server (https://modelcontextprotocol.io)."""

import asyncio
import atexit
import functools
import shlex
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from textenv.core.event_loop import wait_for
from textenv.errors import InputError, require, require_choice, require_positive
from textenv.turns.adapters.libraries import library
from textenv.turns.tools import Tool


class MCPToolError(RuntimeError):
    """The server ran a tool, and said that it failed."""


def mcp_tools(
    server: object, *, only: Sequence[str] | None = None, start_timeout: float = 60.0, **kwargs: Any
) -> list[Tool]:
    """The tools of an MCP server, to pass as `tools`. All rows share one connection.

    :param server: A URL, a command (as text, a list of words or `StdioServerParameters`), or an
        `MCPServer` to run in this process.
    :param only: The names of the tools to offer. By default, all of them.
    :param start_timeout: The seconds that the server may take to start and answer.
    :param kwargs: Passed to `mcp.Client`, such as `auth`.
    """
    require_positive(start_timeout=start_timeout)
    require(not isinstance(only, str), f"only must be a list of names, not the text {only!r}.")
    connection = Connection(_located(server), start_timeout, kwargs)
    try:
        [listed] = wait_for([connection.list_tools()])
        require(listed, f"The MCP server {connection.name} has no tools.")
        for name in only or ():
            require_choice("MCP tool", name, listed)
    except BaseException:
        connection.close()
        raise
    return [
        Tool(functools.partial(connection.call, name), _schema(listed[name]), connection.close)
        for name in (listed if only is None else only)
    ]


class Connection:
    """Opens when it is first needed, and again after it has been closed or lost."""

    def __init__(self, server: Any, start_timeout: float, kwargs: dict[str, Any]) -> None:
        self.server = server
        self.start_timeout = start_timeout
        self.kwargs = kwargs
        self._session: _Session | None = None

    def __reduce__(self) -> tuple:
        return Connection, (self.server, self.start_timeout, self.kwargs)

    def __deepcopy__(self, memo: dict) -> "Connection":
        """Gymnasium copies an env's arguments, and the copy must close the server that is running."""
        return self

    @property
    def name(self) -> str:
        if isinstance(self.server, _mcp().StdioServerParameters):
            return repr(shlex.join([self.server.command, *self.server.args]))
        return repr(getattr(self.server, "name", self.server))

    async def list_tools(self) -> dict[str, Any]:
        client = await self._open().client()
        tools: dict[str, Any] = {}
        cursors = [None]
        while client.server_capabilities.tools is not None:
            page = await client.list_tools(cursor=cursors[-1])
            tools |= {tool.name: tool for tool in page.tools}
            if page.next_cursor in cursors:
                break
            cursors.append(page.next_cursor)
        return tools

    async def call(self, name: str, /, **arguments: object) -> object:
        session = self._open()
        client = await session.client()
        try:
            result = await client.call_tool(name, arguments)
        except (_mcp().ConnectionClosedError, _mcp().SessionNotFoundError):
            session.stop()
            raise
        text = "\n".join(map(_text, result.content))
        if result.is_error:
            raise MCPToolError(text)
        # Servers are asked to repeat structured content as text, and not all do.
        return text if text or result.structured_content is None else result.structured_content

    def close(self) -> None:
        """Returns once a server that we started has ended."""
        session = self._session
        if session is not None and not session.task.done():
            wait_for([session.close()])

    def _open(self) -> "_Session":
        if self._session is None or self._session.stopping:
            self._session = _Session(self)
        return self._session


class _Session:
    """One task enters and leaves the client, as its cancel scopes demand. Calls may come from any other."""

    def __init__(self, connection: Connection) -> None:
        self.stopping = False
        self._client: Any = None
        self._failure = f"The connection to the MCP server {connection.name} was closed."
        self._settled = asyncio.Event()
        self._scope = library("anyio", "mcp", "mcp_tools").CancelScope()
        self.task = asyncio.create_task(self._run(connection))
        # The server has its own process group, so neither Ctrl-C nor our exit would reach it.
        atexit.register(self._close_at_exit)

    async def client(self) -> Any:
        await self._settled.wait()
        require(self._client is not None, self._failure)
        return self._client

    def stop(self) -> None:
        self.stopping = True
        self._scope.cancel()

    async def close(self) -> None:
        self.stop()
        await asyncio.shield(self.task)

    def _close_at_exit(self) -> None:
        wait_for([self.close()])

    async def _run(self, connection: Connection) -> None:
        mcp, server = _mcp(), connection.server
        try:
            if isinstance(server, mcp.StdioServerParameters):
                # A notebook's `sys.stderr` is no file that a process can write to.
                server = mcp.stdio_client(server, errlog=sys.__stderr__)
            self._scope.deadline = asyncio.get_running_loop().time() + connection.start_timeout
            with self._scope:
                async with mcp.Client(server, **connection.kwargs) as self._client:
                    self._scope.deadline = float("inf")
                    self._settled.set()
                    await asyncio.Event().wait()
            if not self.stopping:
                raise TimeoutError(f"no answer within start_timeout={connection.start_timeout} seconds")
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            self._failure = f"Cannot connect to the MCP server {connection.name}: {error}"
        finally:
            self.stopping = True
            self._client = None
            self._settled.set()
            atexit.unregister(self._close_at_exit)


def _located(server: object) -> object:
    mcp = _mcp()
    if isinstance(server, str):
        if server.strip().startswith(("http://", "https://")):
            return server.strip()
        try:
            server = shlex.split(server)
        except ValueError as error:
            raise InputError(f"Cannot read the command {server!r}: {error}") from error
    if isinstance(server, list | tuple):
        require(server, "The MCP server's command is empty.")
        command, *arguments = map(str, server)
        return mcp.StdioServerParameters(command=command, args=arguments)
    require(
        isinstance(server, mcp.StdioServerParameters | mcp.server.Server | mcp.server.MCPServer),
        f"mcp_tools takes a URL, a command or an mcp.server.MCPServer, not a {type(server).__name__}.",
    )
    return server


def _schema(tool: Any) -> dict[str, Any]:
    # Chat templates read `properties`, which a server may leave out for a tool with no arguments.
    parameters = tool.input_schema | {"properties": tool.input_schema.get("properties", {})}
    function = {"name": tool.name, "description": (tool.description or "").strip(), "parameters": parameters}
    return {"type": "function", "function": function}


def _text(block: Any) -> str:
    """The model reads only text, so it is told what else there was."""
    part = block.resource if block.type == "resource" else block
    if hasattr(part, "text"):
        return part.text
    return f"[{block.type}: {getattr(part, 'uri', None) or part.mime_type}]"


@functools.cache
def _mcp() -> ModuleType:
    mcp = library("mcp", "mcp", "mcp_tools")
    require(
        hasattr(mcp, "ConnectionClosedError"), "mcp_tools needs mcp 2.4 or later. Run: pip install -U mcp"
    )
    library("mcp.server", "mcp", "mcp_tools")
    return mcp
