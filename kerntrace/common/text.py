"""Source text and PTX as bytes. They need not be UTF-8: other bytes pass through unchanged."""


def encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def decode(data: bytes) -> str:
    return data.decode("utf-8-sig", errors="surrogateescape")
