import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent

CONV = """def conv(float(X) a, float(C) k) -> (out) {
    out(x) logsumexp=! a(p) + k(X - 1 + x - p)
}"""
CLOUD = """def cloud(float(N, D) x, float(M, D) y, float(M) g) -> (out) {
    d(i, j) +=! (x(i, c) - y(j, c)) * (x(i, c) - y(j, c))
    out(i) logsumexp=! g(j) - d(i, j)
}"""


def run_python(code, **environment):
    """The output of `code` in a new process, so that a crash fails one test and no more."""
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT / "tests")]), **environment}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, f"exit {done.returncode}\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}"
    return done.stdout
