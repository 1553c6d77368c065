"""The record and ring layout, shared by the probes, the drain and the decoder.

Device memory
-------------
Each hardware warp slot (`%smid * %nwarpid + %warpid`) owns one row of the table and 32 rings.
The lowest active lane records, into its own ring, so a ring never has two writers. Lane 0's is
the large *main* ring. The small *side* rings only see use while a warp is split.

    control   main rings: offset u64, bytes u32 | turn u32 | side rings: the same | 0   256 B
    table     per slot: the live warp's identity, 4 x u32 | 32 cursors | padding | mark 160 B
    main      per slot: one ring                                                 2^n B, aligned
    side      per slot: 32 rings, of which lane 0's is unused                    2^m B, aligned

Offsets count from the control block, so they hold in every process that maps it. A ring size of
zero turns recording off. A cursor counts the bytes ever written to its ring, modulo 2^32. The
identity shares a 32-byte sector with lane 0's cursor, so that one copy sees both at one moment.

Turns
-----
In a run that may sample, probes *take turns*: a starting warp also reads the turn and its mark.
It does not record if the turn has the bit of its SM, modulo 16. The traced process writes the turn
on its stream, just before a launch. The mark is the cursor at which the main ring is half full,
plus 1, or else zero. The drain moves it on. A warp that starts beyond it sets the turn to STOPPED,
so nothing more is recorded until the next turn. If the slot's last warp was of the same launch, it
goes on to seven eighths, so that a launch is seldom cut in the middle.

Records
-------
A record is two 32-bit words:

              low word              high word
                                    31 30 29      18 17       13 12        0
    event     %globaltimer / 32     | 0 |    site   | lanes - 1 |  %clock   |
    data      32 bits of value      | 0 |    site   |       extra       | 1 |

The high word is stored with `cursor * LAP_FACTOR` added. Subtracting that again leaves the top
two bits zero only if the record belongs to this lap of the ring. That catches a record which has
not arrived yet, or has been overwritten. The set bit keeps a data record from being all zeros,
which is what unused memory holds.

A warp's main ring reads:

    START  event [PAYLOAD [PAYLOAD_HIGH]]  event ...  EXIT  BLOCK_X  BLOCK_YZ  GRID

A wait is an event whose `%clock` bits are zero. It lasts until the next event in its ring. Where
no other comes at once, that is a `resume`, which has no `%clock` either.

The identity comes last because a ring keeps its newest records: whatever survives of a warp is
followed by its identity, either in the ring or, while it is still running, in the table.
A starting warp clears up to 88 bytes ahead of its cursor, which in a full ring are the oldest.

Readings
--------
With `reads_mbarriers`, each retry of a wait writes the mbarrier's two halves at the cursor, and
does not advance it:

    reading   32 bits of mbarrier   | 0100 | site, 12 | address / 8, 15 | parity awaited |

They get the lap tag of their place too. The set bit makes them a record of neither this lap nor
the last, so the drain leaves them, and the warp's next records take their place.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass
from enum import IntEnum

LAYOUT_VERSION = 1  # programs that `kerntrace nvcc` has built depend on this layout
LANES = 32
RECORD_BYTES = 8

CONTROL_BYTES = 256
CONTROL_ENTRY_BYTES = 16
ROW_BYTES = 160
IDENTITY_BYTES = 16  # block x | block y, z << 16 | grid id | warp, kernel << WARP_BITS
WARP_BITS = 5

TURN_AT = 12  # in the control block
GRID_AT, MARK_AT = 8, ROW_BYTES - 4  # in a row
TURN_SMS = 16
NO_SMS, STOPPED = (1 << TURN_SMS) - 1, 0xFFFFFFFF  # turns

# A module's link to the rings: the control block's address, the slots, and its first kernel's id.
LINK = struct.Struct("<QII")
LINK_SIGNATURE = b"kerntrace link\x9d\xe1"  # follows it, so that it can be found in a cubin

TICK_SHIFT = 5  # a record's time is in ticks of 32 ns, and wraps every 137 s
CYCLE_BITS = 13
LANES_SHIFT = CYCLE_BITS
SITE_SHIFT = 18
SITE_BITS = 12
LAP_SHIFT = SITE_SHIFT + SITE_BITS
# A record's lap tag is its cursor times this, which tells it from a stale one in the same place.
# One lap changes the tag's top two bits for any ring size, and the tag leaves the cycle bits alone.
LAP_FACTOR = 0x55555400

READING, READING_SITE_SHIFT = 1 << LAP_SHIFT, 16
READING_END = READING + (1 << READING_SITE_SHIFT + SITE_BITS)

MAX_RUN_RECORDS = 16  # the most that a lane writes before it publishes its cursor
MIN_RING_BYTES = 2 * MAX_RUN_RECORDS * RECORD_BYTES
MAX_RING_BYTES = 2 << 20
SIDE_RING_DIVISOR = 64

MAX_KERNEL_ID = (1 << (SITE_SHIFT - 1)) - 1  # ids start at 1


class Tag(IntEnum):
    """Site numbers with a fixed meaning. A module's own sites start at FIRST_SITE."""

    START = 1
    EXIT = 2
    PAYLOAD = 3
    PAYLOAD_HIGH = 4
    BLOCK_X = 5  # extra: the warp's index in its block
    BLOCK_YZ = 6  # extra: the kernel id
    GRID = 7


FIRST_SITE = 16
MAX_SITES = (1 << SITE_BITS) - FIRST_SITE
TRAILER_RECORDS = 3


@dataclass(frozen=True)
class Geometry:
    """The sizes of one set of rings."""

    sms: int
    slots_per_sm: int
    main_bytes: int
    side_bytes: int

    @classmethod
    def with_main_ring(cls, sms: int, slots_per_sm: int, main_bytes: int) -> Geometry:
        side_bytes = max(main_bytes // SIDE_RING_DIVISOR, MIN_RING_BYTES)
        return cls(sms, slots_per_sm, main_bytes, side_bytes)

    @property
    def slots(self) -> int:
        return self.sms * self.slots_per_sm

    @property
    def side_offset(self) -> int:
        """Where the side rings start, counted from the first main ring."""
        return self.slots * self.main_bytes

    @property
    def ring_bytes(self) -> int:
        return self.side_offset + self.slots * LANES * self.side_bytes
