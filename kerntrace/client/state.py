"""Whether this process is recording. Quick to import, as every host range asks."""

import os

from kerntrace.protocol import PAUSED_VARIABLE, SOCKET_VARIABLE

is_recording = bool(os.environ.get(SOCKET_VARIABLE))
is_paused = is_recording and PAUSED_VARIABLE in os.environ
