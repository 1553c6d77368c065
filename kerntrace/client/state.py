"""Whether this process is recording. Quick to import, as every host range asks."""

import os

from kerntrace.protocol import PAUSED_VARIABLE, RANGE_VARIABLE, SOCKET_VARIABLE

is_recording = bool(os.environ.get(SOCKET_VARIABLE))
range_pattern = os.environ.get(RANGE_VARIABLE, "") if is_recording else ""
is_paused = is_recording and PAUSED_VARIABLE in os.environ
