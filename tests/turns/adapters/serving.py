"""Runs a web app on a free port of this machine."""

import contextlib
import socket
import threading

import uvicorn


@contextlib.contextmanager
def serving(app):
    # It listens from here on, so a client can connect before the server's thread is ready.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()
