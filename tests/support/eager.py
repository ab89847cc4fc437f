"""libblutrain's eager mode through ctypes, so that NumPy can check it."""

import ctypes as c

import numpy as np

from tests.support.project import BUILD

DTYPES = [np.float32, "bf16", np.float16, np.int32, np.int64, np.bool_]


class Dim(c.Structure):
    _fields_ = [("size", c.c_int64), ("role", c.c_int)]


class Shape(c.Structure):
    _fields_ = [("rank", c.c_int), ("dims", Dim * 8)]


class Error(c.Structure):
    _fields_ = [("status", c.c_int), ("message", c.c_char * 1024), ("frames", c.c_char * 512)]


class Refused(Exception):
    pass


def as_argument(x):
    if isinstance(x, tuple):
        return Shape(len(x), (Dim * 8)(*map(Dim, x)))
    if isinstance(x, np.ndarray):
        return x.ctypes.data_as(c.c_void_p)
    if isinstance(x, str):
        return x.encode()
    return {int: c.c_int64, float: c.c_double}.get(type(x), lambda same: same)(x)


class Eager:
    """`g.NAME(...)` calls bt_NAME. A tuple is a shape."""

    def __init__(self, device):
        self.library = c.CDLL(BUILD / "lib/libblutrain.so.1")
        self.library.bt_shape_of.restype = Shape
        self.graph = c.c_void_p()
        self.checked(
            self.library.bt_eager_open, device.encode(), c.c_uint64(1), c.byref(self.graph)
        )

    def __getattr__(self, name):
        function = getattr(self.library, f"bt_{name}")
        return lambda *arguments: function(self.graph, *map(as_argument, arguments))

    def checked(self, function, *arguments):
        error = Error()
        if function(*arguments, c.byref(error)):
            raise Refused(error.message.decode())

    def put(self, array):
        return self.data(DTYPES.index(array.dtype), array.shape, array.copy())

    def get(self, value):
        shape = self.shape_of(value)
        array = np.empty([d.size for d in shape.dims[: shape.rank]], DTYPES[self.dtype_of(value)])
        self.checked(self.read, value, array, array.nbytes)
        return array
