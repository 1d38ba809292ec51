"""The runtime's errors. Each has the same type, and HIP's code, on every device."""

from redkiln.errors import DeviceError, InputError


class RuleError(DeviceError):
    """A call that HIP's rules forbid. It was refused before the driver saw it."""

    code = 999


class InvalidValueError(RuleError, InputError):
    code = 1


class CycleError(InvalidValueError):
    def __init__(self, message: str, nodes: tuple[object, ...] = ()) -> None:
        super().__init__(message)
        self.nodes = nodes


class InvalidConfigurationError(RuleError, InputError):
    code = 9


class InvalidHandleError(RuleError):
    code = 400


class IllegalStateError(RuleError):
    code = 401


class NotFoundError(RuleError):
    code = 500


class NotReadyError(RuleError):
    code = 600


class CaptureUnsupportedError(RuleError):
    code = 900


class CaptureInvalidatedError(RuleError):
    code = 901


class CaptureMergeError(RuleError):
    code = 902


class CaptureUnmatchedError(RuleError):
    code = 903


class CaptureUnjoinedError(RuleError):
    code = 904


class CaptureIsolationError(RuleError):
    code = 905


class CaptureImplicitError(RuleError):
    code = 906


class CapturedEventError(RuleError):
    code = 907


class CaptureWrongThreadError(RuleError):
    code = 908


class UpdateError(RuleError):
    """`result` is HIP's reason: 2 topology, 3 node type, 5 parameters. `node` is the first that differs."""

    code = 910

    def __init__(self, message: str, result: int = 1, node: object = None) -> None:
        super().__init__(message)
        self.result, self.node = result, node


class DriverError(DeviceError):
    """The driver itself reported the failure `code`."""

    def __init__(self, message: str, code: int = 999) -> None:
        super().__init__(message)
        self.code = code


class OutOfMemoryError(DriverError):
    def __init__(self, message: str, code: int = 2) -> None:
        super().__init__(message, code)
