"""How many more files, pipes and sockets this process may open."""

import errno
import resource
import sys

import psutil

_OUT_OF_RESOURCES = {errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS}


def is_shortage(error: BaseException) -> bool:
    """Whether the system lacked descriptors or memory, so that a later try may work."""
    return isinstance(error, OSError) and error.errno in _OUT_OF_RESOURCES


def limit() -> int:
    """What `ulimit -n` shows. It is read each time, since it can be changed from outside."""
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft


def free() -> int:
    """The number of descriptors left below the limit."""
    try:
        return limit() - psutil.Process().num_fds()
    except OSError as error:  # Counting them takes one.
        if is_shortage(error):
            return 0
        raise
