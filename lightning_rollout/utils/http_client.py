"""JSON over HTTP to an OpenAI-compatible server. Its key is read from the environment for each call, and never kept."""

import json
import os
from typing import Any
from urllib.parse import urlsplit

from lightning_rollout.errors import EngineError, EngineLostError, InputError, PassingError

_PASSING = (408, 409, 429, 500, 502, 503, 504)  # the statuses after which a request may succeed if it is made again
_LONGEST_WAIT = 60.0
CONTROL_SECONDS = 120.0  # for a call that generates nothing


class HttpClient:
    """A client of one server, for use on one event loop.

    Args:
        url: The server's base URL, with or without /v1.
        api_key_env: The environment variable that holds the key.
    """

    def __init__(self, url: str, api_key_env: str | None) -> None:
        parts = urlsplit(url if isinstance(url, str) else "")
        if parts.username or parts.password or parts.query:
            raise InputError("A server's URL is logged and saved, so it cannot hold a key. Use `api_key_env`.")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise InputError(f"A server's URL must begin with http:// or https://, not {url!r}.")
        if api_key_env is not None and not (api_key_env.isidentifier() and api_key_env.isupper()):
            raise InputError("`api_key_env` is the name of an environment variable, such as MY_KEY, and not the key.")
        self.url = url.rstrip("/")
        self._key_variable = api_key_env
        self._session: Any = None

    async def call(self, path: str, body: Any = None, seconds: float | None = None) -> Any:
        """Makes a GET, or with a `body` a POST, and returns the JSON of the reply.

        A path such as "/health" starts from the server's root, and one such as "models" from its OpenAI routes.
        Without `seconds` there is no time limit.
        """
        import aiohttp

        if self._session is None:
            # Servers drop an idle connection after 5 s, and one that is used just then would fail.
            self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3))
        key = os.environ.get(self._key_variable or "", "").strip()
        url = self._url_of(path)
        method = "GET" if body is None else "POST"
        options = {"json": body, "timeout": aiohttp.ClientTimeout(seconds), "allow_redirects": False}
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        try:
            async with self._session.request(method, url, headers=headers, **options) as reply:
                text = await reply.text(errors="replace")
        except aiohttp.ClientConnectorError as error:
            raise EngineLostError(f"{url} cannot be reached: {error.strerror}") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise PassingError(f"{url} did not answer: {type(error).__name__}") from None
        if reply.status == 200:
            try:
                return json.loads(text) if text else None
            except ValueError:
                pass
        if key:
            text = text.replace(key, "***")
        message = f"{url} answered {reply.status}: {text[:500]}"
        if reply.status in _PASSING:
            wait = reply.headers.get("Retry-After", "")
            raise PassingError(message, min(float(wait), _LONGEST_WAIT) if wait.isdecimal() else 0.0)
        raise EngineError(message)

    async def first_model(self) -> dict[str, Any]:
        """The first entry of the server's list of models."""
        models = await self.call("models", seconds=30)
        return dict(models["data"][0])

    async def close(self) -> None:
        if self._session:
            session = self._session
            self._session = None
            await session.close()

    def _url_of(self, path: str) -> str:
        if path.startswith("/"):
            return self.url.removesuffix("/v1") + path
        api = self.url if urlsplit(self.url).path else f"{self.url}/v1"
        return f"{api}/{path}"
