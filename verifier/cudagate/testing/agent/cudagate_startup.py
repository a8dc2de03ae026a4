"""Startup hooks that a .pth file imports into every Python process of a test run."""

import atexit
import importlib
import os
import re
import sys

MYPY = False
if MYPY:
    from typing import Any

    from . import cudagate_events as events
    from . import cudagate_unittest
else:
    import cudagate_events as events
    import cudagate_unittest

TEST_MODULE_PATTERN = re.compile(r"(^|\.)_?(tests?|testing|conftest|test_\w+|\w+_test)(\.|$)")


def reject_undeclared_import(name, caller_frame):
    # type: (str, Any) -> None
    """Raise ImportError if the artifact's code imports a test-only module."""
    package = name.partition(".")[0]
    if package not in events.SETTINGS["test_only"]:
        return
    caller = caller_frame.f_globals.get("__name__") or ""
    if caller.partition(".")[0] in events.SETTINGS["own"] and not TEST_MODULE_PATTERN.search(
        caller
    ):
        error_type = getattr(sys.modules[len.__module__], "ModuleNotFoundError", ImportError)
        error = error_type("No module named '%s': the artifact does not declare it" % package)
        error.name = package
        raise error


def install_import_guard():
    # type: () -> None
    # A meta path finder is not sufficient: it is not called for modules already imported.
    builtins = sys.modules[len.__module__]  # type: Any
    original_import, original_import_module = builtins.__import__, importlib.import_module
    is_python_2 = sys.version_info[0] == 2

    def guard_import(name, globals=None, locals=None, fromlist=(), level=-is_python_2):
        # type: (str, Any, Any, Any, int) -> Any
        module = original_import(name, globals, locals, fromlist, level)
        if level <= 0:  # check the resolved name: Python 2 tries a relative import first
            reject_undeclared_import(
                getattr(module, "__name__", name) if level else name, get_caller_frame()
            )
        return module

    def guard_import_module(name, package=None):
        # type: (str, str | None) -> Any
        reject_undeclared_import(name, get_caller_frame())
        return original_import_module(name, package)

    def get_caller_frame():
        # type: () -> Any
        return sys._getframe(1).f_back or sys._getframe(1)

    builtins.__import__ = guard_import
    importlib.import_module = guard_import_module


def record_shadowed_modules():
    # type: () -> None
    prefix = os.path.realpath(sys.prefix) + os.sep
    for name in events.SETTINGS["own"]:
        path = getattr(sys.modules.get(name), "__file__", None)
        if path and not os.path.realpath(path).startswith(prefix):
            events.record_event("shadowed", name, detail=path)


if events.SETTINGS:
    cudagate_unittest.install_hooks()
    atexit.register(record_shadowed_modules)
    if events.SETTINGS["test_only"]:
        install_import_guard()
