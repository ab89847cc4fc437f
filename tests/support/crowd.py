"""Many connections to a server that the test started, which say nothing or never finish."""

import contextlib
import resource
import socket

SIZE = 2000


def limit_descriptors(count):
    """For preexec_fn: the hard limit too, so that the server cannot raise it."""
    return lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (count, count))


@contextlib.contextmanager
def crowd(port, openings):
    """Each connection sends one of the openings, in turn, and then stays open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4 * SIZE)), hard))
    with contextlib.ExitStack() as stack:
        for index in range(SIZE):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port), 60))
            with contextlib.suppress(ConnectionError):
                connection.sendall(openings[index % len(openings)])
        yield
