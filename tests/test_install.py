"""The project as it reaches users."""

import subprocess
import sys
import sysconfig
import zipfile

import pytest

from support import ROOT, expected
from support.servers import ProcessServer


def test_make_says_so_when_there_is_no_python_3_12(tmp_path):
    command = ["make", "-C", ROOT, "serve", "PYTHON=no-such-python", f"VENV={tmp_path}/venv"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode
    assert "podserve needs Python 3.12" in result.stderr


def test_constraints_are_plain_pins():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    assert "jax==0.11.2" in lines
    assert all("==" in line and "/" not in line for line in lines)


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_serves_outside_the_checkout(source, checkpoints, small, tmp_path):
    """Installs the last commit. Dependencies are borrowed from this environment, without its editable hooks."""
    venv, requirement = tmp_path / "venv", f"git+file://{ROOT}"
    if source == "wheel":
        subprocess.run(["git", "clone", "-q", ROOT, tmp_path / "clone"], check=True)
        subprocess.run([sys.executable, "-m", "build", "-o", tmp_path, tmp_path / "clone"], check=True)
        (requirement,) = tmp_path.glob("*.whl")
        assert {name.split("/")[0] for name in zipfile.ZipFile(requirement).namelist() if ".dist-info" not in name} == {
            "podserve"
        }
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run([venv / "bin" / "pip", "install", "-q", "--no-deps", requirement], check=True)
    (site,) = venv.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    with ProcessServer(checkpoints["llama"], tmp_path / "log", [venv / "bin" / "podserve"], **small) as server:
        server.wait_for("curl")
        case = expected("llama")[2]
        reply = server.complete(case["prompt"], temperature=0, max_tokens=3, extra_body={"return_token_ids": True})
        assert reply.choices[0].token_ids == case["output"][:3]
