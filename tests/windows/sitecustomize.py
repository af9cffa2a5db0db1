"""Stands in for the two functions of Windows that Python needs and Wine 8 lacks."""

import _winapi
import ctypes
import os


def getppid():
    information = (ctypes.c_size_t * 6)()  # The last of its words is the parent's number.
    this_process = ctypes.c_void_p(-1)
    size = ctypes.sizeof(information)
    ctypes.windll.ntdll.NtQueryInformationProcess(this_process, 0, information, size, None)
    return information[5]


def copy_file(existing_file_name, new_file_name, flags, progress_routine=None):
    """Like the original, it is native code that Python's own hooks do not see."""
    if not ctypes.windll.kernel32.CopyFileW(existing_file_name, new_file_name, False):
        raise ctypes.WinError()


os.getppid, _winapi.CopyFile2 = getppid, copy_file
