"""Print the pid, then the name of each signal received. SIGUSR2 ends the job. It does not import torch.

Arguments: "setpgrp" creates a process group, and "spawn" runs the job in a child with its own session, like torchrun.
"""

import os
import signal
import subprocess
import sys

if "spawn" in sys.argv:
    sys.exit(subprocess.call([sys.executable, __file__], start_new_session=True))
if "setpgrp" in sys.argv:
    os.setpgrp()

read_descriptor, write_descriptor = os.pipe()
os.set_blocking(write_descriptor, False)
signal.set_wakeup_fd(write_descriptor)
for signal_number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGTSTP}:
    signal.signal(signal_number, lambda *_: None)
print(os.getpid(), flush=True)
while (signal_number := os.read(read_descriptor, 1)[0]) != signal.SIGUSR2:
    print(signal.Signals(signal_number).name, flush=True)
sys.exit(85)
