"""Writes the coordinator's messages by their documented format, with none of the product's code."""

HEADER = b"BT\1\0"


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def number(tag, value):
    return varint(tag << 3) + varint(value)


def field(tag, payload):
    """A length-delimited protobuf field."""
    return varint(tag << 3 | 2) + varint(len(payload)) + payload
