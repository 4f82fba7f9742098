"""How a trainer reaches a server: by a URL, or by an engine's methods. Each engine's folder has the subclasses."""

import asyncio
import http.client
import inspect
import json
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from affinec.cluster.control import first_line
from affinec.errors import AffinecError, TransferError, expect
from affinec.sync.protocol import Request, refusal_in

_CONNECT_SECONDS = 10.0


class Client:
    """Its methods may raise anything."""

    host = ""
    """Where the workers are, if that is known."""

    @property
    def runs_with_its_user(self) -> bool:
        """Whether it is an engine of this process that works only within its user's calls, so that none may overlap."""
        return False

    def check_thread(self) -> None:
        """Raises if this thread must not wait for the server."""

    def check(self) -> None:
        """Raises, with the cure, unless it is safe to send a request."""

    def send(self, request: Request) -> None:
        """Any request but `update`."""
        raise NotImplementedError

    def update(self, request: Request) -> None:
        """Returns when the workers have the weights, or have given up."""
        self.send(request)


class HttpError(TransferError):
    def __init__(self, message: str, help: str, status: int) -> None:
        super().__init__(message, help=help)
        self.status = status


def url_place(url: str) -> tuple[str, str, int, str]:
    """The scheme, the host, the port and the prefix of the routes."""
    if "@" in url:
        raise AffinecError("a server's URL cannot have a user or a password", help="pass api_key=")
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = None
    if not host or parts.scheme not in ("http", "https") or parts.query or not re.fullmatch(r"[!-~]+", url):
        raise AffinecError(f"{url!r} is not a URL such as `http://server-0:8000`")
    return (
        parts.scheme,
        host,
        port or (443 if parts.scheme == "https" else 80),
        parts.path.rstrip("/").removesuffix("/v1"),
    )


class HttpRoutes:
    """It takes no proxy and follows no redirect, so the key and the secret go only where the user said."""

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        expect("api_key", api_key, str | None, "a string")
        if api_key is not None and not re.fullmatch(r"[ -~]+", api_key):
            raise AffinecError("api_key is empty, or has a line break or another character that a header cannot")
        self.url, self.has_key, self._timeout = url, api_key is not None, timeout
        scheme, self.host, self._port, self._prefix = url_place(url)
        self._kind = http.client.HTTPSConnection if scheme == "https" else http.client.HTTPConnection
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )
        self._hidden = {api_key} if api_key else set()

    def post(self, route: str, body: Any, request: Request) -> Any:
        """For a body that has a request in it. The workers' heartbeats tell whether a long one is still at work."""
        if "ticket" in request:
            self._hidden.add(request["ticket"]["secret"])
        return self.call("POST", route, body, patient=request["do"] in ("pause", "update"))

    def call(self, method: str, route: str, body: Any = None, patient: bool = False) -> Any:
        connection = self._kind(self.host, self._port, timeout=min(self._timeout, _CONNECT_SECONDS))
        shown = route.partition("?")[0]
        try:
            try:
                connection.connect()
            except OSError as error:
                help = "check the URL, and wait until the server's /health answers"
                raise TransferError(f"cannot reach {self.url}: {first_line(error)}", help=help) from None
            connection.sock.settimeout(None if patient else self._timeout)
            connection.request(method, self._prefix + route, None if body is None else json.dumps(body), self._headers)
            response = connection.getresponse()
            text = response.read().decode(errors="replace")
        except TimeoutError:
            help = "see its log, or raise `timeout`"
            raise TransferError(f"{self.url} did not answer {shown} within {self._timeout:g} s", help=help) from None
        except (OSError, http.client.HTTPException) as error:
            message = f"{self.url} broke off {shown}: {self._without_secrets(first_line(error))}"
            raise TransferError(message, help="see its log") from None
        finally:
            connection.close()
        return self._result(shown, response.status, text)

    def _result(self, route: str, status: int, text: str) -> Any:
        if status in (401, 403):
            key = "refuses the API key" if self.has_key else "needs an API key"
            raise HttpError(f"{self.url} {key}", "pass the server's key as api_key=", status)
        try:
            answer = json.loads(text)
        except ValueError:
            answer = None
        if status == 200 and isinstance(answer, dict):
            return answer
        fault = answer.get("error", answer) if isinstance(answer, dict) else text
        fault = self._without_secrets(str(fault.get("message", fault) if isinstance(fault, dict) else fault))
        message = f"{self.url} answers {route} with {status}: {fault.strip()[:400]}"
        raise refusal_in(fault, self.url) or HttpError(message, "see its log", status)

    def _without_secrets(self, text: str) -> str:
        for hidden in self._hidden:
            text = text.replace(hidden, "[hidden]")
        return text


def is_actor(engine: Any) -> bool:
    return hasattr(getattr(engine, "collective_rpc", None), "remote")


def call_method(method: Callable[..., Any], loop: asyncio.AbstractEventLoop | None, *args: Any, **kwargs: Any) -> Any:
    """The result of a plain method, of a Ray actor's, or of a coroutine that belongs to `loop`."""
    if hasattr(method, "remote"):
        import ray

        return ray.get(method.remote(*args, **kwargs))
    result = method(*args, **kwargs)
    if not inspect.iscoroutine(result):
        return result
    assert loop
    return (
        asyncio.run_coroutine_threadsafe(result, loop).result()
        if loop.is_running()
        else loop.run_until_complete(result)
    )


def refuse_to_block(loop: asyncio.AbstractEventLoop | None) -> None:
    if loop is not None and asyncio._get_running_loop() is loop:
        raise AffinecError(
            "this call would block the event loop that the engine needs to answer it",
            help="call it through `await asyncio.to_thread(...)`",
        )
