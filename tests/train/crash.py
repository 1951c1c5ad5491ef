"""`python crash.py DIRECTORY DATA MOMENT` trains with checkpoints, and gets SIGKILL or SIGTERM at that moment."""

import os
import signal
import sys
import threading
from pathlib import Path

import jax

from densor._common import progress
from train import toys


def run(directory, data, **options):
    data = {"arrays": toys.ROWS, "function": toys.batch_at}.get(data, data)
    return toys.fit_noisy(data, steps=30, checkpoint_dir=directory, checkpoint_every=4, **options)


def main(directory, data, moment):
    def die_if(condition):
        if condition:
            os.kill(os.getpid(), signal.SIGKILL)

    def die_while_saving(event, args):
        if moment == "saving" and event == "open" and str(args[0]).endswith("manifest.json") and args[1] == "w":
            die_if(Path(directory, "step-000000012").exists())

    def data_that_terminates(step):
        if step == 13 and moment == "terminated":
            os.kill(os.getpid(), signal.SIGTERM)
        elif step == 14:
            progress._GRACE_SECONDS = 0.1
            os.kill(os.getpid(), signal.SIGTERM)
            threading.Event().wait()
        return toys.batch_at(step)

    jax.config.update("jax_num_cpu_devices", 8)
    data = data_that_terminates if moment.startswith("terminated") else data
    sys.addaudithook(die_while_saving)
    run(directory, data, callback=lambda so_far: die_if(moment == "training" and so_far.step == 14), callback_every=7)


if __name__ == "__main__":
    main(*sys.argv[1:])
