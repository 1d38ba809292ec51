"""What has been compiled, on disk. It only ever saves time.

Every file is named after a hash that its content is checked against, so a damaged one is a miss and
is written again. A cache that cannot be written is not an error.
"""

import contextlib
import functools
import hashlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from redkiln import settings
from redkiln.files import atomic_write
from redkiln.plan import Binary, Plan, Signature, codec

_LAYOUT = "v1"
_MOST_PLANS = 16  # under one key, differing in the input values that they were made for
_log = logging.getLogger("redkiln")


@functools.cache
def _fingerprint() -> str:
    """Of redkiln's own source: a version number does not change when a checkout does."""
    digest = hashlib.sha256()
    for path in sorted(path for kind in ("py", "h") for path in Path(__file__).parent.rglob(f"*.{kind}")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def key(*parts: Any) -> str:
    """`parts` must have a repr that is the same in every process."""
    return hashlib.sha256(repr((_fingerprint(), parts)).encode()).hexdigest()[:40]


def _root() -> Path:
    return settings.CACHE_DIR.get() / _LAYOUT


def _read(path: Path) -> bytes:
    data = path.read_bytes()
    if hashlib.sha256(data).hexdigest() != path.name:
        path.unlink()
        raise ValueError(f"{path} is damaged")
    with contextlib.suppress(OSError):
        path.touch()  # What was used last is pruned last.
    return data


def _write(folder: Path, data: codec.Blob) -> str:
    path = folder / hashlib.sha256(data).hexdigest()
    if not (path.exists() and path.stat().st_size == len(data)):
        folder.mkdir(parents=True, exist_ok=True)
        with atomic_write(path, durable=False) as file:
            file.write(data)
    return path.name


def _put(name: str, data: codec.Blob) -> str:
    return _write(_root() / "blobs", data)


def _get(name: str) -> bytes:
    return _read(_root() / "blobs" / Path(name).name)


def _load(kind: str, name: str, decode: Any) -> Iterator[Any]:
    try:
        paths = sorted((_root() / kind / name).glob("[0-9a-f]*"))
    except OSError:
        return
    for path in paths:
        try:
            stored_under, data = json.loads(_read(path))
            item = decode(data)
        except (OSError, ValueError) as error:
            _log.debug("The cache entry %s cannot be used: %s", path, error)
            continue
        if stored_under == name:
            yield item


def _save(kind: str, name: str, encode: Any) -> None:
    folder = _root() / kind / name
    try:
        _write(folder, json.dumps([name, encode()]).encode())
        for stale in sorted(folder.iterdir(), key=lambda path: path.stat().st_mtime)[:-_MOST_PLANS]:
            stale.unlink()
    except OSError as error:
        _warn_once(str(_root()), error.strerror)


@functools.cache
def _warn_once(root: str, reason: str | None) -> None:
    variable = settings.CACHE_DIR.variable
    _log.warning(
        "The cache in %s cannot be written (%s), so nothing is kept. Set %s.", root, reason, variable
    )


def load_signature(digest: str) -> Signature | None:
    return next(_load("signatures", key(digest), codec.decode_signature), None)


def save_signature(digest: str, signature: Signature) -> None:
    _save("signatures", key(digest), lambda: codec.encode_signature(signature))


def load_plans(name: str) -> Iterator[Plan]:
    return _load("plans", name, lambda data: codec.decode_plan(data, _get))


def save_plan(name: str, plan: Plan) -> None:
    _save("plans", name, lambda: codec.encode_plan(plan, _put))


def load_binary(name: str) -> Binary | None:
    return next(_load("kernels", name, lambda data: codec.decode_binary(data, _get)), None)


def save_binary(name: str, binary: Binary) -> None:
    _save("kernels", name, lambda: codec.encode_binary(binary, "", _put))
