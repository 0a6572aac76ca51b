"""Who runs this command."""

import os
import pwd
import socket


def local_user() -> str:
    """Their name, or their number where they have none, as in a container.

    `USER` is not consulted, since anyone can set it and the launch policy goes by this.
    """
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())


def local_operator() -> str:
    """The user and their machine, as actions record them."""
    return f"{local_user()}@{socket.gethostname()}"
