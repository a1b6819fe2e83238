"""uvicorn looks for its end ten times a second, and then waits as long again: longer than most tests take."""

import asyncio
import types
from unittest import mock

import pytest


@pytest.fixture(scope="module", autouse=True)
def quick_polls():
    hurried = types.SimpleNamespace(**vars(asyncio) | {"sleep": lambda seconds: asyncio.sleep(seconds / 10)})
    with mock.patch("uvicorn.server.asyncio", hurried):
        yield
