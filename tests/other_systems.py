"""Run train.py without the calls that another system lacks: python other_systems.py SYSTEM FLAGS...

The calls go before imtrain is imported. Each image that a loader worker opens is announced on standard output.
"""

import ctypes
import errno
import mmap
import os
import platform
import runpy
import socket
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def remove(module, *names):
    for name in names:
        vars(module).pop(name, None)


def conda():
    remove(os, "memfd_create")


def macos():
    import psutil  # noqa: F401  (It and torch have code of their own for macOS, so here they keep Linux's.)
    import torch._dynamo  # noqa: F401

    class LibC(ctypes.CDLL):
        def __getattr__(self, name):
            if name in ("memfd_create", "prctl", "mallopt", "malloc_trim"):
                raise AttributeError(name)
            return super().__getattr__(name)

    def refuse_what_linux_alone_has(event, arguments):
        if event == "socket.__new__" and arguments[2] == socket.SOCK_SEQPACKET:
            raise OSError(errno.EPROTONOSUPPORT, "Protocol not supported")

    remove(os, "memfd_create", "sched_getaffinity", "sched_setaffinity", "fdatasync", "posix_fallocate", "pipe2")
    remove(mmap, "MADV_REMOVE", "MAP_POPULATE")
    remove(errno, "EREMOTEIO")
    ctypes.CDLL, platform.system, platform.libc_ver = LibC, lambda: "Darwin", lambda: ("", "")
    sys.addaudithook(refuse_what_linux_alone_has)

    from imtrain.system import linux

    linux.PROC = linux.CGROUPS = linux.PCI_DEVICES = Path("/nowhere")


def windows():
    sys.platform = "win32"
    sys.modules.update(fcntl=None, resource=None)


def announce_images(main_process=os.getpid()):  # noqa: B008
    def announce(event, arguments):
        if event == "open" and arguments[1] and str(arguments[0]).endswith(".jpg") and os.getpid() != main_process:
            os.write(1, b"A worker opens an image.\n")

    sys.addaudithook(announce)


if __name__ == "__main__":
    {"linux": lambda: None, "conda": conda, "macos": macos, "windows": windows}[sys.argv.pop(1)]()
    announce_images()
    runpy.run_path(str(ROOT / "train.py"), run_name="__main__")
