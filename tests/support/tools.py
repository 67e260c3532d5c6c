"""Programs that some tests need. CI has them all, and must not skip a test for want of one."""

import os
import shutil

import pytest


def require_tool(name):
    if path := shutil.which(name, path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin"):
        return path
    give_up = pytest.fail if os.environ.get("REQUIRE_TOOLS") == "1" else pytest.skip
    return give_up(f"{name} is not installed")
