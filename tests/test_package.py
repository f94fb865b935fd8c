import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder


@pytest.mark.usefixtures("default_model")
def test_the_wheel_alone_runs_the_demo(tmp_path):
    (wheel,) = WheelBuilder(str(Path(__file__).parents[1])).build(
        directory=str(tmp_path), versions=["standard"]
    )
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    packages = {"phsic_torch", "phsic_kernels", "phsic_streaming"}
    assert {path.parent.name for path in tmp_path.glob("site/*/py.typed")} == packages
    assert {path.name for path in tmp_path.glob("site/*") if not path.suffix} == packages
    printed = subprocess.check_output(
        [sys.executable, "-m", "phsic_torch", "demo"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        text=True,
    )
    assert str(tmp_path / "site" / "phsic_torch" / "sample") in printed
    assert "from platform one" in printed.split("score\tresponse\n")[1].splitlines()[0]
