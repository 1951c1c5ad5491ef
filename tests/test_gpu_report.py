"""The table that `make gpu` ends with must not call a failure a success."""

import subprocess
import sys

from helpers import ROOT

from benchmarks import __main__ as command_line
from benchmarks import gpu, sections

REPORT = """<testsuites><testsuite>
<testcase classname="tests.ode.test_a" name="a"/>
<testcase classname="tests.ode.test_a" name="b"><skipped/></testcase>
<testcase classname="tests.test_docs" name="c"><failure/></testcase>
<testcase classname="tests.kernels.backends.cuda.test_cuda" name="d"/>
<testcase classname="tests.kernels.test_cases" name="e"/>
<testcase classname="tests._common.test_errors" name="f"/>
<testcase classname="" name="tests.train.test_fit"><error/></testcase>
</testsuite></testsuites>"""


def test_tests_are_counted_by_package(tmp_path):
    (tmp_path / "report").write_text(REPORT)
    assert gpu.count_tests(tmp_path / "report") == [
        ("tests: _common", "passed", "1 passed, 0 failed, 0 skipped", False),
        ("tests: kernels", "passed", "2 passed, 0 failed, 0 skipped", False),
        ("tests: ode", "passed", "1 passed, 0 failed, 1 skipped", False),
        ("tests: top level", "FAILED", "0 passed, 1 failed, 0 skipped", True),
        ("tests: train", "FAILED", "0 passed, 1 failed, 0 skipped", True),
    ]


def test_a_section_is_judged_by_its_status_and_its_output():
    def judged(status, output):
        return gpu.judge_section("name", status, output)[1:]

    assert judged(0, "| conv | 1 s |") == ("ran", "", False)
    assert judged(0, "| conv | 1 s |\nNot measured: torch") == ("ran", "Not measured: torch", False)
    assert judged(0, "## name\nSkipped: no data.") == ("skipped", "no data.", False)
    assert judged(1, "Traceback\nValueError: bad\nA note") == ("FAILED", "ValueError: bad", True)
    aborted = "The section FAILED with exit status -6 after 3 s."
    assert judged(1, f"{aborted}\nThese sections failed: name.") == ("FAILED", aborted, True)
    assert judged(-11, "") == ("FAILED", "ended by signal 11", True)


def test_a_section_without_its_peer_is_skipped(capsys):
    sections.Section("flows", "learning", ("no_such_peer",)).run()
    assert gpu.judge_section("name", 0, capsys.readouterr().out).result == "skipped"


def test_a_failing_section_does_not_stop_the_next(monkeypatch, capfd):
    monkeypatch.setitem(sections.SECTIONS, "broken", sections.Section("no_such_module", "run"))
    monkeypatch.setitem(sections.SECTIONS, "next", sections.Section("flows", "learning", ("no_such_peer",)))
    monkeypatch.setattr(sys, "argv", ["benchmarks", "broken", "next"])
    monkeypatch.setattr(command_line, "configure_peers", lambda: None)
    monkeypatch.setattr(command_line, "in_new_process", lambda function: function())
    assert command_line.main() == 1
    output = capfd.readouterr().out
    assert "Skipped: not installed: no_such_peer." in output and "These sections failed: broken." in output


def test_it_refuses_without_a_gpu(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    command = [sys.executable, "-m", "benchmarks.gpu", "--tests", "--sections"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 1 and "JAX sees no GPU" in done.stderr
