"""What kerntrace raises and warns."""

INSTALL_HINT = "install kerntrace with the extra for your CUDA version, cu12 or cu13"


class KerntraceError(Exception):
    """Something the user can put right. The message says what, and how."""


class KerntraceWarning(UserWarning):
    """A kernel runs untraced, or tracing may have changed it."""


class MissingToolError(KerntraceError):
    """A compiler or a library that this step needs is not installed."""


class CompileError(KerntraceError):
    """The source does not compile, even with tracing off. The message is the compiler's log."""


class InstrumentError(KerntraceError):
    """The source may be fine, but it cannot be traced."""


class RecordingError(KerntraceError):
    """A file is not a recording that this version can read."""


class DeviceError(KerntraceError):
    """There is no usable GPU, or the driver refused a request."""
