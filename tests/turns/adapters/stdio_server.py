"""An MCP server over stdio, with no library, so that it starts at once. It writes its process id to a file."""

import json
import os
import sys
import time
from pathlib import Path

Path(sys.argv[1]).write_text(str(os.getpid()))
TOOLS = [{"name": name, "inputSchema": {"type": "object"}} for name in ("pid", "die")]
RESULTS = {
    "initialize": {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "s", "version": "1"},
    },
    "tools/list": {"tools": TOOLS},
    "tools/call": {"content": [{"type": "text", "text": str(os.getpid())}]},
}
for request in map(json.loads, sys.stdin):
    if request.get("params", {}).get("name") == "die":
        sys.exit()
    if "id" in request and "mute" not in sys.argv:
        result = RESULTS.get(request["method"])
        answer = {"result": result} if result else {"error": {"code": -32601, "message": "No such method"}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | answer), flush=True)
if "linger" in sys.argv:
    time.sleep(60)
