"""What the extension links, and the libraries that it opens at run time."""

import re
import subprocess
from pathlib import Path

import pytest

import inside
import shardstep as ss
from support import run_python

ROOT = Path(__file__).parents[3]
EXTENSION = Path(inside.core.__file__)
needs_cuda = pytest.mark.skipif(not ss.build_info()["cuda"], reason="needs the CUDA back end")


def test_the_extension_links_only_the_systems_libraries():
    listing = subprocess.check_output(["readelf", "-d", EXTENSION], text=True).splitlines()
    needed = {line.split("[")[1].partition(".")[0] for line in listing if "NEEDED" in line}
    system = {"libc", "libm", "libstdc++", "libgcc_s", "libdl", "librt", "libpthread"}
    assert {name for name in needed if not name.startswith("ld-")} <= system
    assert not [line for line in listing if "PATH" in line]


def test_the_extension_holds_no_path_of_the_build():
    assert f"{ROOT}/".encode() not in EXTENSION.read_bytes()


@pytest.mark.parametrize("imports", ["torch, shardstep as ss", "shardstep as ss; ss.build_info()"])
@pytest.mark.slow_on_gpu
def test_torch_may_come_before_or_after(device, imports):
    code = f"""
import {imports}
import torch, shardstep.torch as sst
weight = torch.nn.Parameter(torch.eye(2, device="{device}"))
(weight @ weight).trace().backward()
sst.Muon([weight], lr=1, weight_decay=0).step()
print(weight[0, 0].item())
"""
    assert float(run_python("-c", code).stdout) == pytest.approx(1 - 1.108, abs=0.03)


def stand_in(folder, soname, source):
    flags = "-shared", "-fPIC", f"-Wl,-soname,{soname}", "-xc", "-"
    subprocess.run(["cc", *flags, "-o", folder / soname], input=source, text=True, check=True)
    return folder / soname


def with_stand_in(tmp_path, soname, source, code):
    """Runs `code` where the only library to be found is one built from `source`."""
    path = stand_in(tmp_path, soname, source)
    start = f"import shardstep as ss, shardstep._libraries as it; it.find = lambda *_: '{path}'\n"
    return run_python("-c", start + code).stdout


INFO = "import sys, shardstep._cli as cli; sys.argv[1:] = ['info']; cli.main()"


FUSSY_BLAS = """
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>
static atomic_int inside;
static _Thread_local int threads = 4;
int openblas_get_parallel(void) { return PARALLEL; }
int openblas_get_num_threads(void) { return 1; }
void openblas_set_num_threads(int count) { if (inside) abort(); }
int omp_get_max_threads(void) { return threads; }
void omp_set_num_threads(int count) { threads = count; }
void cblas_sgemm() {
  const int others = inside++;
  if (PARALLEL ? threads != 1 : others) abort();
  usleep(1000);
  --inside;
}
"""


@pytest.mark.parametrize("parallel", [0, 2], ids=["serial", "openmp"])
def test_each_build_of_openblas_is_called_as_it_allows(tmp_path, monkeypatch, parallel):
    monkeypatch.setenv("SHARDSTEP_NUM_THREADS", "4")
    code = "ss.orthogonalize(ss.zeros((600, 600))); print(ss.build_info()['libraries']['openblas'])"
    source = f"#define PARALLEL {parallel}{FUSSY_BLAS}"
    assert str(tmp_path) in with_stand_in(tmp_path, "libopenblas.so.0", source, code)


@needs_cuda
@pytest.mark.parametrize("version", [21205, 30000])
def test_an_nccl_of_another_version_is_refused(tmp_path, version):
    source = f"int ncclGetVersion(int* version) {{ *version = {version}; return 0; }}"
    code = "try: ss.nccl_unique_id()\nexcept ss.Error as error: print(error)\n" + INFO
    printed = with_stand_in(tmp_path, "libnccl.so.2", source, code)
    error = printed.partition("\n")[0]
    assert f'libnccl.so.2" has the version code {version}' in error
    assert error.endswith(f"extra [cu{ss.build_info()['cuda_version'][:2]}]")
    assert f"nccl: not found: {error}" in printed


def nccl_that_never_ends(version):
    """Has every function. Ending a communicator takes for ever, as when a node's ranks go on."""
    imports = (ROOT / "cuda" / "nccl" / "nccl.hpp").read_text()
    bodies = dict.fromkeys(re.findall(r"SHARDSTEP_IMPORT\(nccl, (\w+)\)", imports), "")
    bodies |= dict.fromkeys(["CommDestroy", "CommAbort"], "for (;;) pause();")
    bodies |= {"GetVersion": f"*first = {version};", "CommInitRankConfig": "*first = 8;"}
    functions = [
        f"int nccl{name}(int* first) {{ {body} return 0; }}" for name, body in bodies.items()
    ]
    return "#include <unistd.h>\n" + "".join(functions)


@pytest.mark.gpu
@pytest.mark.parametrize("ending", ["comm.close()", "sys.last_value = LookupError()"])
@pytest.mark.slow_on_gpu
def test_an_nccl_that_waits_for_other_ranks_does_not_hold_the_process(tmp_path, ending):
    code = f"import sys; comm = ss.NcclCommunicator(bytes(128), 0, 1, 0); {ending}; print('end')"
    assert with_stand_in(tmp_path, "libnccl.so.2", nccl_that_never_ends(22403), code) == "end\n"


ON_A_MOCK_GPU = """
import warnings, unittest.mock as mock
ss._core.nccl_communicator = lambda *given: mock.Mock(device=lambda: given[3])
with warnings.catch_warnings(record=True) as caught:
    ss.NcclCommunicator(bytes(128), 0, 1, {index})
print(*(each.message for each in caught))
"""


@needs_cuda
@pytest.mark.parametrize(("version", "index"), [(22304, 3), (22304, 0), (22403, 3)])
def test_an_nccl_that_takes_memory_on_gpu_0_is_warned_of(tmp_path, version, index):
    code = ON_A_MOCK_GPU.format(index=index)
    printed = with_stand_in(tmp_path, "libnccl.so.2", nccl_that_never_ends(version), code)
    if (version, index) == (22304, 3):
        assert "NCCL 2.23 takes memory on GPU 0 for this rank on cuda:3; install" in printed
    else:
        assert printed == "\n"


@needs_cuda
@pytest.mark.slow
def test_the_default_build_has_machine_code_for_blackwell_where_nvcc_can(tmp_path):
    # The choice is printed before CMake looks for NCCL's and cuBLAS's headers, which it may lack.
    printed = subprocess.run(
        ["cmake", "-S", ROOT, "-B", tmp_path], capture_output=True, text=True
    ).stdout
    can = tuple(map(int, ss.build_info()["cuda_version"].split("."))) >= (12, 8)
    assert f"for 80-real;90a-real;90-virtual{';100-real;120-real' * can}\n" in printed


@needs_cuda
def test_a_cublas_of_another_version_is_not_used(tmp_path, monkeypatch):
    def cublas_line():
        printed = with_stand_in(tmp_path, "libcublasLt.so.11", source, INFO)
        return next(line for line in printed.splitlines() if line.startswith("cublasLt"))

    # Both have every function, so that only the version tells them apart.
    imports = (ROOT / "cuda" / "products" / "blas.cpp").read_text()
    names = re.findall(r"SHARDSTEP_IMPORT\(cublasLt, (\w+)\)", imports)
    source = "".join(f"void cublasLt{name}() {{}}" for name in names)
    major = ss.build_info()["cuda_version"][:2]
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    systems = stand_in(tmp_path, f"libcublasLt.so.{major}", source)
    assert cublas_line() == f"cublasLt: {systems}"

    systems.write_bytes(b"")  # The loader gives up at this, and does not look further.
    line = cublas_line()
    assert 'libcublasLt.so.11" will not do' in line
    assert line.endswith(f"extra [cu{major}]")
