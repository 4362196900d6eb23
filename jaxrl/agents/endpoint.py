"""An OpenAI-compatible server on loopback. It passes requests on, and their responses back."""

import asyncio
import contextlib
import hmac
import itertools
import json
import secrets
import threading
from collections.abc import Coroutine
from typing import Any

from jaxrl.agents.episode import Address
from jaxrl.agents.protocol import Completion, error_body, model_list
from jaxrl.agents.requests import ChatResponse, Ended, Submit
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
_END_OF_STREAM = "[DONE]"


class Endpoint:
    """An HTTP server on a thread of its own, with a URL and an API key for each episode.

    `model` is the name that it lists. A request may name any model.
    """

    def __init__(self, model: str, port: int = 0) -> None:
        self._model = model
        self._secret = secrets.token_bytes()
        self._episode_numbers = itertools.count()
        self._submit_by_path: dict[str, Submit] = {}
        self._root_key: str | None = None
        app = web.Application(client_max_size=REQUEST_BYTES, middlewares=[_report_errors])
        for prefix in ("", "/episodes/{number}"):
            app.router.add_post(f"{prefix}/v1/chat/completions", self._complete)
            app.router.add_get(f"{prefix}/v1/models", self._models)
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
        return self._open(f"/episodes/{next(self._episode_numbers)}/v1", submit)

    def admit_at_root(self, submit: Submit, key: str | None) -> Address:
        """Open `/v1`, as `jaxrl serve` does, with this API key or else a random one."""
        self._root_key = key
        return self._open("/v1", submit)

    def dismiss(self, address: Address) -> None:
        """Close an episode's URL. Later requests to it get the status 410."""
        self._submit_by_path.pop(address.base_url.removeprefix(self._origin), None)

    def close(self) -> None:
        self._run_on_loop(self._runner.cleanup())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _open(self, path: str, submit: Submit) -> Address:
        self._submit_by_path[path] = submit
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

    def _authorize(self, http_request: web.Request) -> Submit:
        """Check the API key, and return where this URL's requests go."""
        number = http_request.match_info.get("number")
        path = "/v1" if number is None else f"/episodes/{number}/v1"
        scheme, _, key = http_request.headers.get("Authorization", "").partition(" ")
        is_right = hmac.compare_digest(_bytes(key.strip()), _bytes(self._key(path)))
        if scheme.lower() != "bearer" or not is_right:
            raise web.HTTPUnauthorized(text="The API key is missing, or is not this URL's.")
        submit = self._submit_by_path.get(path)
        if submit is None:
            raise Ended("The episode has ended.")
        return submit

    async def _models(self, http_request: web.Request) -> web.StreamResponse:
        self._authorize(http_request)
        return web.json_response(model_list(self._model))

    async def _complete(self, http_request: web.Request) -> web.StreamResponse:
        submit = self._authorize(http_request)
        completion = Completion(await http_request.read(), self._model)
        if completion.streams:
            return await self._stream(http_request, completion, submit)
        submit(completion.request)
        response = await asyncio.wrap_future(completion.request.response)
        return web.json_response(completion.whole(response))

    async def _stream(
        self, http_request: web.Request, completion: Completion, submit: Submit
    ) -> web.StreamResponse:
        """Send the response as server-sent events, with its text as it comes."""
        request = completion.request
        pieces: asyncio.Queue[str | None] = asyncio.Queue()  # None follows the last piece
        request.on_text = lambda text: self._loop.call_soon_threadsafe(pieces.put_nowait, text)
        submit(request)
        response: asyncio.Future[ChatResponse] = asyncio.wrap_future(request.response)
        response.add_done_callback(lambda _: pieces.put_nowait(None))
        headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
        stream = web.StreamResponse(headers=headers)

        async def send(*events: Any) -> None:
            texts = (event if event == _END_OF_STREAM else json.dumps(event) for event in events)
            await stream.write("".join(f"data: {text}\n\n" for text in texts).encode())

        try:
            piece = await pieces.get()
            if piece is None:
                response.result()  # nothing is sent yet, so an error can still have its own status
            with contextlib.suppress(ConnectionError):
                await stream.prepare(http_request)
                await send(completion.chunk(role="assistant", content=""))
                characters_sent = 0
                while piece is not None:
                    await send(completion.chunk(content=piece))
                    characters_sent += len(piece)
                    piece = await pieces.get()
                error = response.exception()
                if error:
                    await send(error_body(str(error), None, "server_error"))
                else:
                    last_chunks = completion.last_chunks(response.result(), characters_sent)
                    await send(*last_chunks, _END_OF_STREAM)
        finally:
            response.cancel()
        return stream


def _bytes(text: str) -> bytes:
    return text.encode(errors="replace")


@web.middleware
async def _report_errors(request: web.Request, handler: Any) -> web.StreamResponse:
    """Turn errors into OpenAI's error objects, with statuses that its clients do not retry."""
    try:
        return await handler(request)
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


def _error_response(status: int, message: str, code: str | None = None) -> web.Response:
    return web.json_response(error_body(message, code), status=status)
