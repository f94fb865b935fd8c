import sys
from pathlib import Path

import pytest
import torch

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def pytest_configure(config):
    # The pretence changes torch for the whole process, so the CUDA tests get a run of their own.
    if config.option.markexpr == "cuda" and not torch.cuda.is_available():
        import tests.pretend_gpu  # noqa: F401


def pytest_terminal_summary(terminalreporter):
    if "tests.pretend_gpu" in sys.modules:
        terminalreporter.write_line(
            "There is no GPU, so this was a pretence: the CPU under CUDA's rules of placement."
        )


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device: `pytest -m cuda` runs this on a pretend one")


@pytest.fixture(scope="session", autouse=True)
def no_cache_of_the_user():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PHSIC_CACHE", raising=False)
        yield


@pytest.fixture(scope="session")
def data():
    if not DATA.is_dir():
        pytest.skip("the real data in ../shared/data is absent")
    return DATA


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def cluster():
    distributed = pytest.importorskip("distributed")
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            # With no address of its own, the scheduler's status server listens on all interfaces.
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            worker_dashboard_address="127.0.0.1:0",
        ) as local,
        distributed.Client(local, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="session")
def default_model():
    from phsic_kernels.encoders.sentence import default_encoder

    default_encoder()("downloaded")


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write
