"""An MCP server with one tool, for with_mcp.py."""

from mcp.server import MCPServer

server = MCPServer("arithmetic", log_level="ERROR")


@server.tool()
def multiply(a: int, b: int) -> int:
    """Multiplies two whole numbers."""
    return a * b


if __name__ == "__main__":
    server.run()
