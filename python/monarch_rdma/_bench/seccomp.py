"""Makes this process one that may not copy to or from others."""

import ctypes
import os
import platform
import struct


def forbid_process_vm() -> None:
    """Has the kernel refuse process_vm_readv and process_vm_writev for good, as a container's profile may."""
    seccomp, readv = {"x86_64": (317, 310), "aarch64": (277, 270)}[platform.machine()]
    load_number, jump_if_equal, give, eperm, allow = 0x20, 0x15, 0x06, 0x50001, 0x7FFF0000
    steps = [(load_number, 0, 0, 0), (jump_if_equal, 2, 0, readv), (jump_if_equal, 1, 0, readv + 1)]
    steps += [(give, 0, 0, allow), (give, 0, 0, eperm)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    libc, no_new_privileges, set_filter, all_threads = ctypes.CDLL(None, use_errno=True), 38, 1, 1
    if libc.prctl(no_new_privileges, 1, 0, 0, 0) or libc.syscall(seccomp, set_filter, all_threads, program):
        raise OSError(ctypes.get_errno(), f"cannot install a seccomp filter: {os.strerror(ctypes.get_errno())}")
