"""A Python process with no DataLoader. It prints one line and exits when stdin closes."""

import ctypes
import sys

PR_SET_DUMPABLE = 4

if __name__ == "__main__":
    if "--not-dumpable" in sys.argv:
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
    print(flush=True)
    sys.stdin.read()
