"""TFRecord framing, which data files and TensorBoard's event files share."""

import struct

import google_crc32c


def checksum(content: bytes) -> bytes:
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def is_record_header(head: bytes) -> bool:
    return head[8:12] == checksum(head[:8])


def frame(content: bytes) -> bytes:
    length = struct.pack("<Q", len(content))
    return length + checksum(length) + content + checksum(content)
