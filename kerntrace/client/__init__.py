"""Internal: what runs inside a traced process. It meets supervisor/ only in protocol.py."""
