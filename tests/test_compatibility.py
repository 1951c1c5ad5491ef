"""The first release's module names for kernels and errors still work. Its checkpoints are tested in `train/`."""

import pickle

import numpy as np

import densor as dn

# This is `pickle.dumps(kernel, protocol=0)` at commit 4d961a5.
PICKLED_KERNEL = (
    b"cfunctools\npartial\np0\n(cdensor.compiler.kernel\nKernel\np1\ntp2\nRp3\n(g1\n(t(dp4\nVbackend\np5\nVauto\np6\n"
    b"sNtp7\nb(Vdef f(float(N) a) -> (o) { o +=! a(i) }\np8\nVf\np9\ntp10\nRp11\n."
)


def test_a_pickled_kernel_of_the_first_release_runs():
    kernel = pickle.loads(PICKLED_KERNEL)
    assert isinstance(kernel, dn.Kernel)
    assert kernel(np.arange(4.0)) == 6


def test_errors_are_importable_from_the_module_that_tracebacks_name():
    assert pickle.loads(b"cdensor.errors\nSolveError\n.") is dn.SolveError
    assert dn.SolveError.__module__ == "densor.errors"
