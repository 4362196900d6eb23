"""An OpenAI-compatible server on loopback. It only passes questions on, and their replies back."""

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
from jaxrl.agents.requests import Ask, ChatResponse, Ended
from jaxrl.errors import InputError, LimitReached

try:
    from aiohttp import web
except ImportError as error:
    raise InputError(
        "The OpenAI-compatible endpoint needs the extra `agents`: pip install 'jaxrl[agents]'."
    ) from error

REQUEST_BYTES = 8 << 20
_HOST, _BACKLOG = "127.0.0.1", 4096


class Endpoint:
    def __init__(self, model: str, port: int = 0) -> None:
        """`model` is the name that it lists. A request may name any."""
        self._model, self._secret, self._numbers = model, secrets.token_bytes(), itertools.count()
        self._asks: dict[str, Ask] = {}
        self._root_key: str | None = None
        app = web.Application(client_max_size=REQUEST_BYTES, middlewares=[_errors])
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
            self._origin = f"http://{_HOST}:{self._wait(self._listen(port))}"
        except OSError as error:
            self.close()
            raise InputError(f"Cannot listen on {_HOST}:{port}: {error.strerror}.") from error

    def admit(self, ask: Ask) -> Address:
        """A URL and a key for one episode."""
        self._asks[path := f"/episodes/{next(self._numbers)}/v1"] = ask
        return Address(self._origin + path, self._key(path))

    def admit_at_root(self, ask: Ask, key: str | None) -> Address:
        self._asks["/v1"], self._root_key = ask, key
        return Address(f"{self._origin}/v1", self._key("/v1"))

    def dismiss(self, address: Address) -> None:
        self._asks.pop(address.base_url.removeprefix(self._origin), None)

    def close(self) -> None:
        self._wait(self._runner.cleanup())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _wait(self, work: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _listen(self, port: int) -> int:
        await self._runner.setup()
        await web.TCPSite(self._runner, _HOST, port, backlog=_BACKLOG).start()
        return self._runner.addresses[0][1]

    def _key(self, path: str) -> str:
        """Derived, so that a finished episode's key is still known without being stored."""
        if path == "/v1" and self._root_key:
            return self._root_key
        return f"jaxrl-{hmac.digest(self._secret, _bytes(path), 'sha256').hex()[:40]}"

    def _authorised(self, request: web.Request) -> Ask:
        number = request.match_info.get("number")
        path = "/v1" if number is None else f"/episodes/{number}/v1"
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        is_right = hmac.compare_digest(_bytes(key.strip()), _bytes(self._key(path)))
        if scheme.lower() != "bearer" or not is_right:
            raise web.HTTPUnauthorized(text="The API key is missing, or is not this URL's.")
        if (ask := self._asks.get(path)) is None:
            raise Ended("The episode has ended.")
        return ask

    async def _models(self, request: web.Request) -> web.StreamResponse:
        self._authorised(request)
        return web.json_response(model_list(self._model))

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        ask = self._authorised(request)
        completion = Completion(await request.read(), self._model)
        if completion.streams:
            return await self._stream(request, completion, ask)
        ask(completion.question)
        reply = await asyncio.wrap_future(completion.question.reply)
        return web.json_response(completion.whole(reply))

    async def _stream(
        self, request: web.Request, completion: Completion, ask: Ask
    ) -> web.StreamResponse:
        question, sent = completion.question, 0
        pieces: asyncio.Queue[str | None] = asyncio.Queue()
        question.on_text = lambda text: self._loop.call_soon_threadsafe(pieces.put_nowait, text)
        ask(question)
        reply: asyncio.Future[ChatResponse] = asyncio.wrap_future(question.reply)
        reply.add_done_callback(lambda _: pieces.put_nowait(None))
        headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
        response = web.StreamResponse(headers=headers)

        async def send(*events: Any) -> None:
            lines = (f"data: {e if e == '[DONE]' else json.dumps(e)}\n\n" for e in events)
            await response.write("".join(lines).encode())

        try:
            if (piece := await pieces.get()) is None:
                reply.result()  # a refusal can still have its own status
            with contextlib.suppress(ConnectionError):
                await response.prepare(request)
                await send(completion.chunk(role="assistant", content=""))
                while piece is not None:
                    await send(completion.chunk(content=piece))
                    sent, piece = sent + len(piece), await pieces.get()
                if error := reply.exception():
                    await send(error_body(str(error), None, "server_error"))
                else:
                    await send(*completion.last_chunks(reply.result(), sent), "[DONE]")
        finally:
            reply.cancel()
        return response


def _bytes(text: str) -> bytes:
    return text.encode(errors="replace")


@web.middleware
async def _errors(request: web.Request, handler: Any) -> web.StreamResponse:
    """No status here is one at which OpenAI's clients try again."""
    try:
        return await handler(request)
    except web.HTTPException as error:
        code = {401: "invalid_api_key", 413: "request_too_large"}.get(error.status)
        status, body = error.status, error_body(error.text or error.reason, code)
    except web.RequestPayloadError:
        status, body = 400, error_body("The request's body cannot be read.", None)
    except LimitReached as error:
        status, body = 400, error_body(str(error), error.code)
    except InputError as error:
        status, body = 400, error_body(str(error), None)
    except Ended as error:
        status, body = 410, error_body(str(error), "ended")
    return web.json_response(body, status=status)
