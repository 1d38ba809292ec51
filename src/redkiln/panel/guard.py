"""Who may talk to the page: the right host name, the page's own origin, and the password if there is one."""

import base64
import ipaddress
import secrets
from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# The page loads nothing from elsewhere, and no other page may frame it to steal a click.
_POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'none'"


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


class Guard:
    """ASGI middleware. A foreign site can point its own name at this machine, so names are listed."""

    def __init__(self, app: ASGIApp, names: Iterable[str], password: str) -> None:
        self._app, self._password = app, password
        self._names = {"localhost", "127.0.0.1", "::1", *map(str.lower, names)}

    def _knows(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            return False
        # Behind a password any address will do: a container's port is reached under its host's.
        return name in self._names or (bool(self._password) and _is_address(name))

    def _has_password(self, authorization: str) -> bool:
        try:
            given = base64.b64decode(authorization.partition(" ")[2]).partition(b":")[2]
        except ValueError:
            return False
        return secrets.compare_digest(given, self._password.encode())

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        if not self._knows(host):
            return PlainTextResponse("The panel does not answer to this host name. See --allow-host.", 403)
        origin, site = headers.get("origin"), headers.get("sec-fetch-site")
        foreign = origin not in (None, f"http://{host}", f"https://{host}") or site in (
            "cross-site",
            "same-site",
        )
        follows_link = (scope.get("method"), scope["path"], headers.get("sec-fetch-mode")) == (
            "GET",
            "/",
            "navigate",
        )
        if foreign and not follows_link:
            return PlainTextResponse("The panel takes no request from another origin.", 403)
        if self._password and not self._has_password(headers.get("authorization", "")):
            challenge = {"WWW-Authenticate": 'Basic realm="redkiln panel", charset="UTF-8"'}
            return PlainTextResponse("The panel needs its password, with any user name.", 401, challenge)
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).append("Content-Security-Policy", _POLICY)
            await send(message)

        refusal = None if scope["type"] == "lifespan" else self._refusal(scope)
        await (refusal or self._app)(scope, receive, send_with_policy)
