"""Forks of a process that has imported torch and never started CUDA: fresh, and nearly free."""

import contextlib
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback

import pytest
from _pytest.runner import runtestprotocol


def call(function, seconds=None):
    """The function's result. Raises ChildProcessError if the fork dies without one.

    With `seconds`, the fork is ended after that long, and takes all its own processes with it.
    """
    with tempfile.TemporaryFile() as answer:
        if not (child := os.fork()):
            try:
                if seconds:
                    os.setsid()
                pickle.dump(function(), answer)
                answer.flush()
                os._exit(0)
            except BaseException:
                traceback.print_exc(file=sys.__stderr__)
            finally:
                os._exit(1)
        if status := _wait(child, seconds):
            raise ChildProcessError(f"the test's process ended with status {status}")
        answer.seek(0)
        return pickle.load(answer)


def _wait(child, seconds):
    if seconds is None:
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    deadline = time.monotonic() + seconds
    try:
        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            if time.monotonic() > deadline:
                raise ChildProcessError(f"the test was still running after {seconds} seconds")
            time.sleep(0.01)
        return os.waitstatus_to_exitcode(ended[1])
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)


def run_test(item, nextitem, seconds):
    config = item.config
    config._tmp_path_factory.getbasetemp()  # or each fork would make its own

    def reports():
        found = runtestprotocol(item, log=False, nextitem=nextitem)
        return [config.hook.pytest_report_to_serializable(config=config, report=r) for r in found]

    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    try:
        load = config.hook.pytest_report_from_serializable
        found = [load(config=config, data=data) for data in call(reports, seconds)]
    except ChildProcessError as error:
        found = [pytest.TestReport(item.nodeid, item.location, {}, "failed", str(error), "call")]
    for report in found:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True
