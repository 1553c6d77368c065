"""Gets at what lies between a recording's file and its public tables."""

from typing import NamedTuple

from kerntrace.analysis.coverage import Coverage
from kerntrace.common.buffers import Buffers
from kerntrace.decode import feeding, replay, segments
from kerntrace.decode.index import encode_index
from kerntrace.decode.survey import survey_recording
from kerntrace.recording import format
from kerntrace.recording.chunk_file import append_index
from kerntrace.recording.reader import read_recording


class Piece(NamedTuple):
    source: int
    ring: int
    position: int
    overwritten: int
    identity: tuple
    drained_ns: int
    words: list


def pieces_of(recording):
    """In order of source, ring and position."""
    found = []
    for source, chunks in recording.records.items():
        for chunk in chunks:
            pieces, words = chunk.load(Buffers())
            first = 0
            for ring, count, position, overwritten, identity in pieces.tolist():
                own, first = words[first : first + count].tolist(), first + count
                found.append(
                    Piece(
                        source,
                        ring,
                        position,
                        overwritten,
                        tuple(identity.tolist()),
                        chunk.drained_ns,
                        own,
                    )
                )
    return sorted(found, key=lambda piece: piece[:2])


def survey_of(path):
    return survey_recording(read_recording(path))


def coverage_of(path):
    return Coverage(survey_of(path))


def in_small_steps(patch, words=1):
    """Make a small recording go the way of a large one: in many segments, batches and threads."""
    patch.setattr(segments, "SEGMENT_WORDS", words)
    patch.setattr(replay, "STRIDE_WORDS", 200 * words)
    patch.setattr(feeding, "BATCH_WORDS", 40)
    patch.setattr(feeding, "_FEWEST_SHARED_WORDS", 1)


def as_chunk(kind, body):
    header = format.CHUNK_HEADER.pack(format.SYNC, kind, len(body), format.checksum(kind, body))
    return header + body


def add_index(path):
    survey = survey_of(path)
    append_index(path, encode_index(survey.scan, survey.recording))
