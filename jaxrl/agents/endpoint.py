"""An OpenAI-compatible server on loopback. It passes requests on, and their responses back."""

import asyncio
import contextlib
import functools
import hmac
import itertools
import re
import secrets
import threading
from collections.abc import Coroutine
from typing import Any

from jaxrl.agents.api.call import Call, Site, error_body
from jaxrl.agents.api.completions import ChatCompletion, PlainCompletion, TokenCompletion
from jaxrl.agents.api.fields import Json
from jaxrl.agents.api.responses import ResponsesCall
from jaxrl.agents.episode import Address
from jaxrl.agents.open_files import raise_open_file_limit
from jaxrl.agents.requests import ChatResponse, Ended, Piece, Submit
from jaxrl.errors import InputError, LimitReached

try:
    from aiohttp import web
except ImportError as error:
    raise InputError(
        "The OpenAI-compatible endpoint needs the extra `agents`: pip install 'jaxrl[agents]'."
    ) from error

REQUEST_BYTES = 8 << 20
_HOST = "127.0.0.1"
_BACKLOG = 4096
_CALLS: dict[str, type[Call]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/responses": ResponsesCall,
    "/v1/completions": PlainCompletion,
    "/inference/v1/generate": TokenCompletion,
}
_MODELS = "/v1/models"


class Endpoint:
    """An HTTP server on a thread of its own, with a URL and an API key for each episode.

    `model` is the name that it lists. A request may name any model.
    """

    def __init__(self, model: str, port: int = 0) -> None:
        raise_open_file_limit()
        self._model = model
        self._secret = secrets.token_bytes()
        self._episode_numbers = itertools.count()
        self._sites: dict[str, Site] = {}
        self._root_key: str | None = None
        app = web.Application(client_max_size=REQUEST_BYTES, middlewares=[_report_errors])
        for prefix in ("", "/episodes/{number}"):
            for path, kind in _CALLS.items():
                app.router.add_post(prefix + path, functools.partial(self._complete, kind))
            app.router.add_get(prefix + _MODELS, self._models)
        app.on_response_prepare.append(_close_an_episodes_connection)
        self._runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=1
        )
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="endpoint", daemon=True)
        self._thread.start()
        try:
            self._origin = f"http://{_HOST}:{self._run_on_loop(self._listen(port))}"
        except OSError as error:
            self.close()
            raise InputError(f"Cannot listen on {_HOST}:{port}: {error.strerror}.") from error

    def admit(self, submit: Submit) -> Address:
        """Open a new URL for one episode. Its requests go to `submit`."""
        return self._open(f"/episodes/{next(self._episode_numbers)}/v1", submit, is_episode=True)

    def admit_at_root(self, submit: Submit, key: str | None) -> Address:
        """Open `/v1`, as `jaxrl serve` does, with this API key or else a random one."""
        self._root_key = key
        return self._open("/v1", submit, is_episode=False)

    def dismiss(self, address: Address) -> None:
        """Close an episode's URL. Later requests to it get the status 410."""
        self._sites.pop(address.base_url.removeprefix(self._origin), None)

    def close(self) -> None:
        self._run_on_loop(self._runner.cleanup())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _open(self, path: str, submit: Submit, *, is_episode: bool) -> Address:
        self._sites[path] = Site(submit=submit, model=self._model, is_episode=is_episode)
        return Address(base_url=self._origin + path, api_key=self._key(path))

    def _run_on_loop(self, work: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _listen(self, port: int) -> int:
        await self._runner.setup()
        await web.TCPSite(self._runner, _HOST, port, backlog=_BACKLOG).start()
        return self._runner.addresses[0][1]

    def _key(self, path: str) -> str:
        """The API key of a path. It is derived, so a finished episode's key needs no storage."""
        if path == "/v1" and self._root_key:
            return self._root_key
        return f"jaxrl-{hmac.digest(self._secret, _bytes(path), 'sha256').hex()[:40]}"

    def _authorize(self, http_request: web.Request) -> Site:
        """Check the API key, and return what stands behind this URL."""
        number = http_request.match_info.get("number")
        path = "/v1" if number is None else f"/episodes/{number}/v1"
        scheme, _, key = http_request.headers.get("Authorization", "").partition(" ")
        # Azure's header serves a client whose bearer token is not its caller's to choose.
        key = http_request.headers.get("api-key", key if scheme.lower() == "bearer" else "")
        if not hmac.compare_digest(_bytes(key.strip()), _bytes(self._key(path))):
            raise web.HTTPUnauthorized(text="The API key is missing, or is not this URL's.")
        site = self._sites.get(path)
        if site is None:
            raise Ended("The episode has ended.")
        return site

    async def _models(self, http_request: web.Request) -> web.StreamResponse:
        self._authorize(http_request)
        entry = {"id": self._model, "object": "model", "created": 0, "owned_by": "jaxrl"}
        return web.json_response({"object": "list", "data": [entry]})

    async def _complete(self, kind: type[Call], http_request: web.Request) -> web.StreamResponse:
        site = self._authorize(http_request)
        call = kind(await http_request.read(), site)
        if call.streams:
            return await self._stream(http_request, call, site.submit)
        site.submit(call.request)
        return web.json_response(call.whole(await asyncio.wrap_future(call.request.response)))

    async def _stream(
        self, http_request: web.Request, call: Call, submit: Submit
    ) -> web.StreamResponse:
        """Send the response as server-sent events, with its text as it comes."""
        request = call.request
        pieces: asyncio.Queue[Piece | None] = asyncio.Queue()  # None follows the last piece
        request.on_text = lambda piece: self._loop.call_soon_threadsafe(pieces.put_nowait, piece)
        submit(request)
        response: asyncio.Future[ChatResponse] = asyncio.wrap_future(request.response)
        response.add_done_callback(lambda _: pieces.put_nowait(None))
        headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
        stream = web.StreamResponse(headers=headers)

        async def send(events: list[Json], ending: str = "") -> None:
            await stream.write(("".join(map(call.as_text, events)) + ending).encode())

        try:
            piece = await pieces.get()
            # Nothing is sent yet, so an error can still have its own status.
            first_events = call.first_events(piece or response.result())
            with contextlib.suppress(ConnectionError):
                await stream.prepare(http_request)
                await send(first_events)
                while piece is not None:
                    await send(call.piece_events(piece))
                    piece = await pieces.get()
                error = response.exception()
                if error:
                    await send([call.failure_event(str(error))])
                else:
                    await send(call.last_events(response.result()), call.end_of_stream)
        finally:
            response.cancel()
        return stream


def _bytes(text: str) -> bytes:
    return text.encode(errors="replace")


async def _close_an_episodes_connection(request: web.Request, response: web.StreamResponse) -> None:
    """Let no client keep a connection, which works only on the event loop that opened it.

    OpenAI's Agents SDK has one pool for the whole process, and would give it to another episode.
    """
    if request.path.startswith("/episodes/"):
        response.force_close()
        response.headers["Connection"] = "close"


@web.middleware
async def _report_errors(request: web.Request, handler: Any) -> web.StreamResponse:
    """Turn errors into OpenAI's error objects, with statuses that its clients do not retry."""
    try:
        return await handler(request)
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
        return _error_response(error.status, _no_such_route(request), "unknown_route")
    except web.HTTPException as error:
        code = {401: "invalid_api_key", 413: "request_too_large"}.get(error.status)
        return _error_response(error.status, error.text or error.reason, code)
    except web.RequestPayloadError:
        return _error_response(400, "The request's body cannot be read.")
    except LimitReached as error:
        return _error_response(400, str(error), error.code)
    except InputError as error:
        return _error_response(400, str(error))
    except Ended as error:
        return _error_response(410, str(error), "ended")


def _no_such_route(request: web.Request) -> str:
    episode = re.match(r"/episodes/\d{1,20}", request.path)
    prefix = episode[0] if episode else ""
    routes = [f"POST {prefix}{path}" for path in _CALLS]
    return (
        f"There is no route {request.method} {request.path:.200}. "
        f"The routes are {', '.join(routes)} and GET {prefix}{_MODELS}."
    )


def _error_response(status: int, message: str, code: str | None = None) -> web.Response:
    return web.json_response(error_body(message, code), status=status)
