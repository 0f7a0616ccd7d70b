"""`python -m lab.hung_mount FOLDER COMMAND...` runs a command for which FOLDER is a hung mount.

It is a FUSE mount whose server never answers, in a mount namespace that ends with the command.
"""

import ctypes
import os
import sys

_CLONE_NEWNS = 0x20000
_MS_REC_PRIVATE = 0x4000 | 0x40000


def main(folder, *command):
    libc = ctypes.CDLL(None, use_errno=True)

    def check(result):
        if result:
            sys.exit(f"cannot make a private FUSE mount: {os.strerror(ctypes.get_errno())}")

    check(libc.unshare(_CLONE_NEWNS))
    check(libc.mount(b"none", b"/", None, ctypes.c_ulong(_MS_REC_PRIVATE), None))
    server = os.open("/dev/fuse", os.O_RDWR)
    os.set_inheritable(server, True)
    options = f"fd={server},rootmode=40000,user_id={os.getuid()},group_id={os.getgid()}"
    check(libc.mount(b"hung", os.fsencode(folder), b"fuse", ctypes.c_ulong(0), options.encode()))
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
