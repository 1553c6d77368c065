"""What kerntrace raises and warns."""

import errno

INSTALL_HINT = "install kerntrace with the extra for your CUDA version, cu12 or cu13"


class KerntraceError(Exception):
    """Something the user can put right. The message says what, and how."""


class KerntraceWarning(UserWarning):
    """A kernel runs untraced, or tracing may have changed it."""


class MissingToolError(KerntraceError):
    """A compiler or a library that this step needs is not installed."""


class UnreadableCubinError(MissingToolError):
    """No nvdisasm that is installed can read a cubin."""


class CompileError(KerntraceError):
    """The source does not compile, even with tracing off. The message is the compiler's log."""


class InstrumentError(KerntraceError):
    """The source may be fine, but it cannot be traced."""


class DeclinedError(InstrumentError):
    """The machine-code route leaves a kernel as it is. The message is the reason."""


class BinaryError(KerntraceError):
    """A file is not a cubin or a fatbin that can be probed."""


class ClosedLibraryError(BinaryError):
    """A cubin is part of one of NVIDIA's closed libraries."""

    def __init__(self, message: str, library: str) -> None:
        super().__init__(message)
        self.library = library


class RecordingError(KerntraceError):
    """A file is not a recording that this version can read."""


class DeviceError(KerntraceError):
    """There is no usable GPU, or the driver refused a request."""


def explain(error: KerntraceError | OSError | MemoryError) -> str:
    """One line on what went wrong, with the file and the remedy where there is one."""
    if isinstance(error, KerntraceError):
        return str(error)
    if isinstance(error, MemoryError) or error.errno == errno.ENOMEM:
        return (
            "there is not enough memory; use a machine with more, or record less with --kernel, "
            "--blocks or --max-size"
        )
    reason = error.strerror or str(error)
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"cannot write {error.filename or 'the output'}: {reason}; make room there"
    return f"{error.filename}: {reason}" if error.filename else reason
