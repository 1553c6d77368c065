"""The recording's file format. docs/recording-format.md describes it."""

from __future__ import annotations

import hashlib
import struct
from dataclasses import dataclass, field
from enum import Enum, IntEnum, IntFlag

import numpy as np
from isal import isal_zlib

from kerntrace.common.arrays import Array
from kerntrace.recording.mbarriers import MbarrierReading
from kerntrace.recording.sites import Site
from kerntrace.recording.snippets import SourceFile
from kerntrace.ring_layout import LAP_FACTOR, RECORD_BYTES

MAGIC = b"KTRACE\r\n"
VERSION = 3
MAX_SOURCES = MAX_SMS = 1 << 12
FILE_HEADER = struct.Struct("<8sI4x")

SYNC = b"\xd3KT\x9c"
CHUNK_HEADER = struct.Struct("<4s4sII")  # SYNC, kind, bytes (a multiple of 8), checksum
RECORDS_HEADER = struct.Struct("<IIqq")  # source, pieces, when the drain last looked, and now
# After that in a packed chunk: records, deflated bytes, cycles in 256 ticks, its first and last
# ring, and whether it has main rings and side rings.
PACKED_HEADER = struct.Struct("<IIIII??2x")
GAP = struct.Struct("<Q")  # where the next chunk would start, had nothing been let go

# A piece is a stretch of one ring. Positions count records since the ring was made.
PIECE = np.dtype(
    [
        ("ring", "<u4"),  # slot * 32 + lane
        ("count", "<u4"),
        ("position", "<i8"),
        ("overwritten", "<i8"),  # records lost just before this piece
        ("identity", "<u4", 4),  # of the warp that was live at the piece's end
    ]
)


ACTIVITY_HEADER = struct.Struct("<IIq")  # pid, rows, how many more CUPTI dropped

# Something that a stream or a host thread did, on the host's clock.
ACTIVITY = np.dtype(
    [
        ("kind", "<u4"),
        ("correlation", "<u4"),  # shared by a call and its work, or by the rows of one range
        ("start_ns", "<i8"),
        ("end_ns", "<i8"),
        ("name", "<u8"),
        ("amount", "<i8"),  # a kernel's grid id, bytes moved, a stream range's error, or flags
        ("device", "<u4"),
        ("track", "<u4"),  # the stream or the thread
        ("grid", "<u4", 3),
        ("block", "<u2", 3),
        ("registers", "<u2"),
        ("shared_bytes", "<u4"),
        ("graph", "<u4"),
        ("cluster", "u1", 3),
        ("is_open", "u1"),  # a range that had not ended; a later row takes its place if it does
    ]
)


class ActivityKind(IntEnum):
    KERNEL = 1
    COPY = 2
    MEMSET = 3
    STREAM_RANGE = 4
    CALL = 5  # this and the rest are on a host thread
    HOST_RANGE = 6
    NVTX_RANGE = 7
    OPERATOR = 8


class RangeFlag(IntFlag):
    """A host range's `amount`. With none of these, CUDA events timed whatever slices it has."""

    DERIVED = 1  # its slices are worked out from the calls and the work that CUPTI timed
    DERIVED_BEGIN = 2  # CUPTI stopped within it, so an event timed only the end of its slice
    SENT_OPEN = 4  # with either: an earlier row showed it still open


QUEUES_WORK = 1  # the `amount` of a call that launches, copies or fills
PAUSED_RANGE = "recording paused"  # the name of a host range
AUTOGRAD_THREAD = "pt_autograd_"  # how the names begin of those that run PyTorch's backward passes


class OwnWork(str, Enum):
    """Host ranges that kerntrace adds by itself, by their names."""

    SET_UP = "kerntrace set-up"  # which holds up a kernel's first launch
    TUNING = "autotuning, untraced"

    @property
    def name_id(self) -> int:
        return range_name_id(self.value)


class Chunk(bytes, Enum):
    RUN = b"RUN "
    SOURCE = b"SRC "
    MODULE = b"MOD "
    RECORDS = b"RECS"
    PACKED_RECORDS = b"RECZ"
    INDEX = b"INDX"
    ANCHOR = b"ANCH"
    ACTIVITY = b"ACTS"
    PACKED_ACTIVITY = b"ACTZ"
    NAMES = b"NAME"
    CHECKPOINT = b"SEEN"
    PROCESS = b"PROC"
    EXPECTED = b"EXPT"
    LAUNCH_LOG = b"SAMP"
    CUT = b"CUT "
    GAP = b"GAP "
    NOTE = b"NOTE"
    END = b"END "


@dataclass(frozen=True)
class SourceInfo:
    """One process's rings on one device."""

    id: int
    pid: int
    device: int
    device_name: str
    sms: int
    slots_per_sm: int
    main_bytes: int
    side_bytes: int
    timer_step_ns: int
    clock_khz: int
    timer_origin_ns: int  # what %globaltimer read when the recording began


@dataclass(frozen=True)
class Machine:
    name: str = ""
    boot: str = ""  # recordings that share this share a host clock
    origin_ns: int = 0  # what that clock read when the recording began
    wall_error_ns: int | None = None  # how far its time of day can be off, if that is known


@dataclass(frozen=True)
class Process:
    pid: int
    host: str
    rank: int | None
    has_lost_activity: bool = field(default=False, compare=False)  # it ended with CUPTI on


@dataclass(frozen=True)
class KernelInfo:
    name: str
    untraced_registers: int
    traced_registers: int
    side_effects: list[str]


@dataclass(frozen=True)
class ModuleInfo:
    first_kernel_id: int
    kernels: list[KernelInfo]
    sites: list[Site]
    # An index knows its recording by the modules' repr, which source has no bearing on.
    files: list[SourceFile] = field(default_factory=list, repr=False)
    code: list[SourceFile] = field(default_factory=list, repr=False)  # for each kernel, or for none


@dataclass(frozen=True)
class Anchor:
    """One moment on the host's clock and on a source's, both counted from the recording's start."""

    source: int
    host_ns: int
    timer_ns: int
    error_ns: int


@dataclass(frozen=True)
class Checkpoint:
    """When a source's rings had all been read, so that a warp with no exit was live."""

    source: int
    host_ns: int
    fault: str = ""  # the error that had ended its kernels some time before, if one is known
    may_have_faulted: bool = False  # its process ended without saying
    mbarriers: tuple[MbarrierReading, ...] = ()
    read_ns: int = 0  # when those were taken; one is stale if its warp was drained later

    @classmethod
    def at_exit(cls, source: int, host_ns: int, fault: str | None) -> Checkpoint:
        return cls(source, host_ns, fault or "", may_have_faulted=fault is None)


@dataclass(frozen=True)
class Name:
    """What an activity is called and, for a range, where in the script it is."""

    id: int
    text: str
    file: str = ""
    line: int = 0


@dataclass(frozen=True)
class Cut:
    """All that the size cap has let go. Offsets are as they would be had nothing gone."""

    records: int = 0
    activities: int = 0
    until_ns: int = 0  # warps from before this may be missing
    until_offset: int = 0  # where the last chunk of records that went had ended
    shift: int = 0  # how much further on the chunks after the last gap would otherwise lie
    activity_until_ns: int = 0
    activity_until_offset: int = 0


def thread_name_id(pid: int, thread: int) -> int:
    return pid << 32 | thread


def range_name_id(text: str, file: str = "", line: int = 0) -> int:
    digest = hashlib.blake2b(ascii((text, file, line)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def host_range_row(name: Name, thread: int, start_ns: int, end_ns: int) -> Array:
    row = np.zeros(1, ACTIVITY)
    row["kind"], row["name"], row["track"] = ActivityKind.HOST_RANGE, name.id, thread
    row["start_ns"], row["end_ns"] = start_ns, end_ns
    return row


def checksum(kind: bytes, *parts: bytes | memoryview) -> int:
    crc = isal_zlib.crc32(kind)
    for part in parts:
        crc = isal_zlib.crc32(part, crc)
    return crc


def remove_lap_tags(records: Array, positions: Array) -> Array:
    """Return the records' high words, with the top bits set in those not written there this lap."""
    words = records.view("<u4")
    tags = positions.astype(np.uint32)
    tags *= np.uint32(RECORD_BYTES * LAP_FACTOR & 0xFFFFFFFF)
    fields: Array = words[1::2] - tags
    fields[records == 0] = 0xFFFFFFFF
    return fields
