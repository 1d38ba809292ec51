"""A model as the caller gave it: identified by its content, and parsed only if that is needed."""

import hashlib
import os
from typing import Any

from redkiln import cache
from redkiln.frontends import Model
from redkiln.plan import Signature


class Source:
    def __init__(self, model: Any) -> None:
        self._given, self._model = model, None
        self.digest = _digest(model)  # None if the model cannot be cached
        signature = self.digest and cache.load_signature(self.digest)
        if not signature:
            signature = self.model.signature
            if self.digest and self.model.external_files:
                self.digest = cache.key(self.digest, *map(_digest, self.model.external_files))
            elif self.digest:
                cache.save_signature(self.digest, signature)
        self.signature: Signature = signature

    @property
    def model(self) -> Model:
        if self._model is None:
            self._model, self._given = _read(self._given), None
        return self._model


def _read(model: Any) -> Any:
    from redkiln.frontends import onnx  # A warm compile gets by without it.

    return onnx.read(model)


def _digest(model: Any) -> str | None:
    if isinstance(model, (bytes, bytearray, memoryview)):
        return hashlib.sha256(model).hexdigest()
    if isinstance(model, (str, os.PathLike)):
        if not os.path.isfile(model):  # A pipe can be read only once; the frontend explains the rest.
            return None
        try:
            with open(model, "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError:
            return None
    try:
        return _digest(model.SerializeToString())
    except Exception:  # Over 2 GB, or no model at all, which the frontend explains.
        return None
