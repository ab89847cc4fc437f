"""Many connections to a server that the test started, which say nothing or never finish."""

import contextlib
import resource
import socket

SIZE = 2000


def limit_descriptors(count):
    """For preexec_fn: the hard limit too, so that the server cannot raise it."""
    return lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (count, count))


@contextlib.contextmanager
def crowd(place, openings):
    """To a port or a Unix socket. Each connection sends an opening, in turn, and stays open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4 * SIZE)), hard))
    is_port = isinstance(place, int)
    with contextlib.ExitStack() as stack:
        for index in range(SIZE):
            connection = socket.socket(socket.AF_INET if is_port else socket.AF_UNIX)
            stack.enter_context(connection).settimeout(60 if is_port else None)
            connection.connect(("127.0.0.1", place) if is_port else place)
            with contextlib.suppress(ConnectionError):
                connection.sendall(openings[index % len(openings)])
        yield
