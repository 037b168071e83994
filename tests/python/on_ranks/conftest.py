"""What the cases share that run on every rank of one job."""

import os
import sys
from pathlib import Path

import pytest

import lockstep


@pytest.fixture(scope="session", autouse=True)
def team():
    init = sys.modules.get("lockstep.torch", lockstep).init
    return init(timeout=60)


@pytest.fixture
def folder(request):
    """A path for this case, the same on all ranks."""
    return Path(os.environ["TEST_SCRATCH"], request.node.name)


@pytest.fixture(scope="session")
def alone(team):
    """A team of this rank alone."""
    return team.subteam([team.rank])
