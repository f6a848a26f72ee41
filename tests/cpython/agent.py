"""Runs one module of CPython's tests, natively or as an agent: `agent.py FOLDER MODULE`.

It runs the tests that FOLDER/wanted.json lists, or all if that is null. As each starts and ends, it
appends a line to FOLDER/log, so that the caller can go on after one that hangs or crashes.
"""

import json
import os
import sys
import tempfile
import unittest
from importlib import import_module

from test import support


class Log(unittest.TestResult):
    def __init__(self, path):
        super().__init__()
        self._path, self._process = path, os.getpid()

    def write(self, *record):
        if os.getpid() == self._process:  # and not a test's fork that went astray
            with open(self._path, "a", encoding="ascii") as file:
                file.write(json.dumps(record) + "\n")

    def startTest(self, test):  # noqa: N802
        self.write(test.id(), "started", "")
        self._outcome = "passed", ""

    def stopTest(self, test):  # noqa: N802
        self.write(test.id(), *self._outcome)

    def addSkip(self, test, reason):  # noqa: N802
        if not hasattr(test, "test_case"):  # a skipped subtest leaves its test standing
            self._end(test, "skipped", reason)

    def addError(self, test, error):  # noqa: N802
        self._end(test, "failed", self._exc_info_to_string(error, test)[-3000:])

    addFailure = addError  # noqa: N815

    def addSubTest(self, test, subtest, error):  # noqa: N802
        if error:
            self.addError(test, error)

    def _end(self, test, *outcome):
        self._outcome = outcome
        if not isinstance(test, unittest.TestCase):  # the set-up of a class or a module
            self.write(test.id(), *outcome)


def cases(suite):
    for each in suite:
        yield from cases(each) if isinstance(each, unittest.TestSuite) else [each]


def select(suite, wanted):
    """Filters in place, because some modules have a kind of suite of their own."""
    for each in suite:
        if isinstance(each, unittest.TestSuite):
            select(each, wanted)
    suite._tests = [t for t in suite if isinstance(t, unittest.TestSuite) or t.id() in wanted]


def main(folder, module):
    support.use_resources = {}  # no network, and none of the other optional resources
    support.verbose = 0
    os.chdir(tempfile.mkdtemp())
    log = Log(f"{folder}/log")
    try:
        suite = unittest.TestLoader().loadTestsFromModule(import_module(f"test.{module}"))
    except unittest.SkipTest as reason:
        return log.write(module, "skipped", str(reason))
    with open(f"{folder}/wanted.json") as file:
        if (wanted := json.load(file)) is not None:
            select(suite, set(wanted))
    log.write(module, "listed", [each.id() for each in cases(suite)])
    return suite.run(log)


if __name__ == "__main__":
    main(sys.argv.pop(1), sys.argv.pop(1))
