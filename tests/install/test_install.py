"""Installing in each way, and the manual's shell blocks, in a fresh clone of the last commit."""

import os
import re
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "PET_LOCAL_ADDR": "127.0.0.1"}
# make takes these from the environment, which keeps the two short.
ARGS = {"make demo": "--steps 20", "make test": "tests/python/rules/test_adamw.py"}

pytestmark = pytest.mark.timeout(3600)


class Shell:
    """With a Python environment of its own."""

    def __init__(self, folder):
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        outer = {
            k: v for k, v in os.environ.items() if not k.startswith(("MAKE", "PYTHON", "ARGS"))
        }
        self.env = {**outer, **LOOPBACK, "PATH": f"{folder}/bin:{os.environ['PATH']}"}

    def __call__(self, command, cwd):
        env = {**self.env, "ARGS": ARGS.get(command, "")}
        done = subprocess.run(command, shell=True, cwd=cwd, env=env, capture_output=True, text=True)
        assert done.returncode == 0, f"{command}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
        return done.stdout


def run_page(shell, clone, page):
    for block in re.findall(r"^```sh\n(.*?)^```", (clone / page).read_text(), re.S | re.M):
        for line in block.splitlines():
            shell(line.partition(" #")[0].strip(), clone)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    subprocess.run(["git", "clone", "--quiet", ROOT, folder], check=True)
    return folder


@pytest.fixture(scope="module")
def installed(clone, tmp_path_factory):
    """A shell after the page on installing, which also leaves the sdist and the wheel."""
    shell = Shell(tmp_path_factory.mktemp("env"))
    shell("pip install 'pip>=25.1' && pip install --group build --group test", clone)
    run_page(shell, clone, "docs/install.md")
    return shell


PAGES = [
    str(path.relative_to(ROOT))
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```sh" in path.read_text() and path.name != "install.md"
]


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_commands_succeed(installed, clone, page):
    run_page(installed, clone, page)


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize("source", ["{0}/dist/*.whl", "{0}/dist/*.tar.gz", "git+file://{0}"])
def test_an_installed_package_trains_outside_the_checkout(clone, tmp_path, source):
    shell = Shell(tmp_path / "env")
    shell(f"pip install {source.format(clone)}", tmp_path)
    (tmp_path / "spirals.py").write_text((clone / "examples/spirals.py").read_text())
    assert float(shell("python spirals.py", tmp_path).split()[-1]) > 0.98
    assert f"openblas: {tmp_path}" in shell("shardstep info", tmp_path)
    assert "torch" not in shell("pip freeze", tmp_path)


@pytest.mark.usefixtures("installed")
def test_the_wheel_and_the_sdist_hold_nothing_of_the_build(clone):
    with zipfile.ZipFile(next(clone.glob("dist/*.whl"))) as wheel:
        assert "shardstep/py.typed" in wheel.namelist()
        for name in wheel.namelist():
            assert name.startswith("shardstep")
            assert not re.search(
                rb"/tmp/|site-packages/|" + re.escape(bytes(clone)), wheel.read(name)
            )
    with tarfile.open(next(clone.glob("dist/*.tar.gz"))) as sdist:
        assert not [name for name in sdist.getnames() if re.search(r"/(build|\.venv)/|\.so$", name)]
