from contextlib import ExitStack

import pytest

from agentfn.testing import FakeProvider


@pytest.fixture
def start_fake():
    with ExitStack() as stack:
        yield lambda script, **options: stack.enter_context(FakeProvider(script, **options))
