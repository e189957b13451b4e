import os
import shutil
import tempfile

import pytest

from stepwell.startup import collect_garbage_less_often  # and telemetry is off before any library is imported

collect_garbage_less_often()

# Before Prefect is imported, so that the tests never touch the developer's own servers or databases.
HOME = tempfile.mkdtemp(prefix="stepwell-tests-")
THEIRS = ("PREFECT_API_", "PREFECT_CLIENT_", "PREFECT_PROFILE", "PREFECT_UI_", "MLFLOW_TRACKING_", "RAY_ADDRESS")
for name in [name for name in os.environ if name.startswith(THEIRS)]:
    del os.environ[name]
os.environ.update(STEPWELL_HOME=HOME, PREFECT_HOME=f"{HOME}/prefect", OMP_NUM_THREADS="1")


def pytest_unconfigure():
    shutil.rmtree(HOME, ignore_errors=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.tiny import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def project(tmp_path, tiny_model):
    from tests.project import Project

    return Project(tmp_path, tiny_model)


@pytest.fixture(scope="session")
def prefect_server():
    """A real server that the tests share, as a user's own would be."""
    from stepwell.flows.prefect_client import flush_events_and_logs, using
    from stepwell.flows.services.prefect_server import prefect_api

    with prefect_api() as api:
        api.wait()
        yield api
        with using(api):
            flush_events_and_logs(None)


@pytest.fixture
def prefect(prefect_server):
    """Points this process at the shared server, and gives a client."""
    from prefect import get_client

    from stepwell.flows.prefect_client import using

    with using(prefect_server), get_client(sync_client=True) as client:
        yield client


@pytest.fixture
def page():
    from playwright.sync_api import expect, sync_playwright

    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on the PATH")
    flags = ["--disable-gpu", "--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        flags.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
        page = playwright.chromium.launch(executable_path=chromium, args=flags).new_page()
        page.set_default_timeout(90_000)
        expect.set_options(timeout=90_000)
        yield page
