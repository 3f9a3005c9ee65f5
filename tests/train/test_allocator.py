import os
import platform
import subprocess
import sys

import pytest

COUNT_FAULTS = """
import ctypes, resource, threading
from pullback.train.allocator import keep_freed_memory

libc = ctypes.CDLL(None)
libc.malloc.restype, size = ctypes.c_void_p, 24 << 20

def steps():
    for _ in range(4):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        blocks = [libc.malloc(size) for _ in range(4)]
        for block in blocks:
            ctypes.memset(block, 1, size)
        for block in blocks:
            libc.free(ctypes.c_void_p(block))
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)

def in_a_thread():
    (thread := threading.Thread(target=steps)).start()
    thread.join()

with keep_freed_memory():
    in_a_thread()
steps()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left alone")
@pytest.mark.parametrize(("tuning", "kept"), [({}, True), ({"MALLOC_TOP_PAD_": "0"}, False)])
def test_freed_memory_is_reused_unless_the_user_has_tuned_malloc(tuning, kept):
    command = [sys.executable, "-c", COUNT_FAULTS]
    during, after = map(int, subprocess.check_output(command, env=os.environ | tuning).split())
    assert (during < 10) == kept and after >= 10
