"""ONNX's element types and stored tensors, with the data that lies in files beside the model."""

import math
import os
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from redkiln import dtypes
from redkiln.dtypes import DType
from redkiln.errors import ModelError, UnsupportedError
from redkiln.frontends.onnx.wire import read_bytes


def dtype_of(code: int) -> DType:
    try:
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise UnsupportedError(f"the element type number {code} is unknown") from None
    if dtype not in dtypes.ALL:
        name = onnx.TensorProto.DataType.Name(code).lower()
        raise UnsupportedError(f"the element type {name} is not supported; only real numbers and bool are")
    return dtype


class TensorReader:
    """Reads the tensors of the model at `path`, or of one in memory if that is None."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self.files: dict[Path, None] = {}

    def dense(self, tensor: onnx.TensorProto, data: np.ndarray | None = None) -> np.ndarray:
        dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
        try:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                data = self._external(tensor, math.prod(shape) * dtype.itemsize)
            elif tensor.HasField("raw_data"):
                data = np.frombuffer(tensor.raw_data, np.uint8)
            elif data is None:
                return numpy_helper.to_array(tensor)
            return data.view(dtype).reshape(shape)
        except ValueError as error:
            raise ModelError(
                f"the data of the tensor {tensor.name!r} does not fit its type, {dtype}{list(shape)}"
            ) from error

    def sparse(self, tensor: onnx.SparseTensorProto) -> np.ndarray:
        values, indices = self.dense(tensor.values), self.dense(tensor.indices)
        array = np.zeros(tuple(tensor.dims), values.dtype)
        try:
            array.flat[indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, array.shape)] = (
                values
            )
        except (IndexError, ValueError) as error:
            raise ModelError(f"the sparse tensor {tensor.values.name!r} has bad indices") from error
        return array

    def _external(self, tensor: onnx.TensorProto, size: int) -> np.ndarray:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        path = self._locate(tensor.name, entries.get("location", ""))
        offset = int(entries.get("offset") or 0)
        try:
            with open(path, "rb") as file:
                if not 0 <= offset <= os.fstat(file.fileno()).st_size - size:
                    raise ModelError(f"{path} ends before the tensor {tensor.name!r}. Download it again.")
                file.seek(offset)
                data = read_bytes(file, size)
        except OSError as error:
            raise ModelError(
                f"cannot read its weights from {path}: {error.strerror}. Keep that file with the model."
            ) from error
        self.files[path] = None
        return data

    def _locate(self, name: str, location: str) -> Path:
        if self._path is None:
            raise ModelError(f"the tensor {name!r} is stored in {location!r}. Pass the model's path instead.")
        path = self._path.parent / location
        # In a hub's cache the model and its data are both links, into one folder of blobs.
        folders = self._path.parent.resolve(), self._path.resolve().parent
        if not path.exists() and (folders[1] / location).exists():
            path = folders[1] / location
        if not any(Path(os.path.realpath(path)).is_relative_to(folder) for folder in folders):
            raise ModelError(
                f"the tensor {name!r} is stored in {location!r}, outside the model's folder. "
                "Only files inside it are read."
            )
        return path
