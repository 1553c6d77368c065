"""Takes a recording's file apart, and puts one together."""

from kerntrace.recording import format
from tests.support.reading import as_chunk


def chunks_in(path):
    """Each one's kind and body."""
    data, at = path.read_bytes(), format.FILE_HEADER.size
    while at < len(data):
        _, kind, size, _ = format.CHUNK_HEADER.unpack_from(data, at)
        at += format.CHUNK_HEADER.size + size
        yield kind, data[at - size : at]


def save_chunks(path, chunks):
    header = format.FILE_HEADER.pack(format.MAGIC, format.VERSION)
    path.write_bytes(header + b"".join(as_chunk(*each) for each in chunks))
    return path
