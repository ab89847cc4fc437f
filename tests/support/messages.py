"""Writes the coordinator's messages by their documented format, with none of the product's code."""

import ctypes
import ctypes.util
import struct

HEADER = b"BT\1\0"


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def number(tag, value):
    return varint(tag << 3) + varint(value)


def field(tag, payload):
    """A length-delimited protobuf field."""
    return varint(tag << 3 | 2) + varint(len(payload)) + payload


def double(tag, value):
    return varint(tag << 3 | 1) + struct.pack("<d", value)


def exchange(address, *frames):
    """Sends the frames in order, and returns the first reply."""
    dealer, linger, receive_timeout = 5, 17, 27
    zmq = ctypes.CDLL(ctypes.util.find_library("zmq"))
    zmq.zmq_ctx_new.restype = zmq.zmq_socket.restype = ctypes.c_void_p
    context = ctypes.c_void_p(zmq.zmq_ctx_new())
    socket = ctypes.c_void_p(zmq.zmq_socket(context, dealer))
    for option, value in ((linger, 0), (receive_timeout, 30_000)):
        zmq.zmq_setsockopt(socket, option, ctypes.byref(ctypes.c_int(value)), ctypes.c_size_t(4))
    zmq.zmq_connect(socket, address.encode())
    for frame in frames:
        zmq.zmq_send(socket, frame, ctypes.c_size_t(len(frame)), 0)
    reply = ctypes.create_string_buffer(4096)
    size = zmq.zmq_recv(socket, reply, ctypes.c_size_t(len(reply)), 0)
    zmq.zmq_close(socket)
    zmq.zmq_ctx_term(context)
    assert size > 0
    return reply.raw[:size]
