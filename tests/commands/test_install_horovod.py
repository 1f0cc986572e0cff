"""The choices and the refusals. `make test` runs the build itself, and the other tests train through it."""

import dataclasses
import subprocess
import sys

import pytest

from mpibench.backends.tensorflow.cuda_version import cuda_version
from mpibench.commands.install_horovod import cuda, wheels
from mpibench.commands.install_horovod.build import Build, prepare
from mpibench.commands.install_horovod.command import plan
from mpibench.commands.install_horovod.toolchain import Framework, Mpi, find_compiler, find_mpi
from mpibench.errors import BadInput
from tests.support.needs import need_modules

MPI = Mpi("Open MPI v4.1.4", "/usr/bin/mpicxx")
CUDA_TORCH, CPU_TENSORFLOW = Framework("torch", "2.14.1", "99.1"), Framework("tensorflow", "2.22.0", None)


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """A described CUDA 99, on a machine with no GPU."""
    script(tmp_path / "bin/nvcc", "echo 'Cuda compilation tools, release 99.0, V99.0.1' sm_80 sm_90")
    for name in ("include/cuda_runtime.h", "nccl/include/nccl.h", "nccl/lib/libnccl.so.2"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("HOROVOD_NCCL_HOME", str(tmp_path / "nccl"))
    return tmp_path


def test_nccl_is_chosen_for_each_framework_from_its_build_and_the_toolkit(toolkit, tmp_path_factory):
    torch, tensorflow = plan([CUDA_TORCH, CPU_TENSORFLOW], MPI, "auto", (80, 90))
    assert (torch.cuda.home, tensorflow.cuda) == (str(toolkit), None)
    assert plan([CUDA_TORCH], MPI, "none", ())[0].cuda is None

    folder = tmp_path_factory.mktemp("build")
    environment = prepare(torch, ("c++",), "cmake", folder)
    assert (environment["HOROVOD_GPU_OPERATIONS"], environment["HOROVOD_BUILD_CUDA_CC_LIST"]) == (
        "NCCL",
        "80,90",
    )
    assert (folder / "libnccl.so").resolve() == toolkit / "nccl/lib/libnccl.so.2"


def test_without_a_matching_toolkit_auto_says_why_and_nccl_is_refused(toolkit, capsys):
    other = dataclasses.replace(CUDA_TORCH, cuda="98.0")
    assert plan([other], MPI, "auto", ())[0].cuda is None
    assert (
        "CPU only, because torch was built with CUDA 98.0, but no CUDA 98 toolkit" in capsys.readouterr().out
    )
    for framework, message in ((other, "set CUDA_HOME"), (CPU_TENSORFLOW, "is a CPU build")):
        with pytest.raises(BadInput, match=message):
            plan([framework], MPI, "nccl", ())
    with pytest.raises(BadInput, match="cannot build for compute capability 60, only for 80, 90"):
        plan([CUDA_TORCH], MPI, "nccl", (60,))


@pytest.mark.parametrize("text", ["80,100", "8.0;10.0", "sm_100, sm_80", "8.0 10.0"])
def test_architectures_are_read_as_people_write_them(text):
    assert cuda.parse_architectures(text) == (80, 100)


def test_a_wheel_is_cached_by_mpi_cuda_and_framework_versions(toolkit):
    build = Build(CUDA_TORCH, MPI, cuda.find_cuda(CUDA_TORCH, ()))
    changes = [
        {},
        {"mpi": Mpi("Open MPI v5.0.11", MPI.compiler)},
        {"cuda": None},
        {"cuda": dataclasses.replace(build.cuda, version="99.2")},
        {"framework": dataclasses.replace(CUDA_TORCH, version="2.14.2")},
    ]
    assert len({dataclasses.replace(build, **change).key for change in [{}, *changes]}) == len(changes)


INCLUDES = "|-include|string|-include|cstdint|-include|stdexcept"


@pytest.mark.parametrize(
    ("version", "file", "added"),
    [
        ("2.13.0+cpu", "/a b/ops.cc", f"|-std=c++17|-g0{INCLUDES}"),
        ("2.14.1", "/src/ops.cc", f"|-std=c++20|-g0{INCLUDES}"),
        ("2.13.0", "/src/xla_mpi_ops.cc", f"|-std=c++17|-g0{INCLUDES}|-UTENSORFLOW_VERSION"),
        ("2.14.1", "/tmp/from_nvcc.cpp", ""),
    ],
)
def test_the_compiler_wrapper_overrides_the_standard_for_horovods_own_files(tmp_path, version, file, added):
    wrapper = prepare(
        Build(Framework("torch", version, None), MPI, None), ("printf", "|%s"), "cmake", tmp_path
    )["CXX"]
    assert subprocess.check_output([wrapper, "-std=c++14", file], text=True) == f"|-std=c++14|{file}{added}"


def test_a_file_that_lacks_its_standard_headers_is_compiled(tmp_path):
    """Horovod's group_table.h is such a file."""
    (tmp_path / "group_table.cc").write_text(
        "std::string name; std::uint8_t kind; std::logic_error error(name);"
    )
    wrapper = prepare(Build(Framework("torch", "2.13.0", None), MPI, None), ("c++",), "cmake", tmp_path)[
        "CXX"
    ]
    for compiler, code in (("c++", 1), (wrapper, 0)):
        command = [compiler, "-fsyntax-only", tmp_path / "group_table.cc"]
        assert subprocess.run(command, capture_output=True).returncode == code


def test_the_members_that_flatbuffers_assigns_to_are_not_constant(tmp_path):
    header = tmp_path / "a b/third_party/flatbuffers/include/flatbuffers/stl_emulation.h"
    header.parent.mkdir(parents=True)
    header.write_text("pointer const data_; \n const size_type count_; \n const int other;")
    environment = prepare(Build(Framework("torch", "2.13.0", None), MPI, None), ("c++",), "true", tmp_path)
    subprocess.run([environment["HOROVOD_CMAKE"], tmp_path / "a b"], check=True)
    assert header.read_text() == "pointer data_; \n size_type count_; \n const int other;"


def test_horovod_finds_the_driver_where_only_libcuda_so_1_exists(tmp_path, k80_driver):
    (tmp_path / "cuda_util.cc").write_text(
        "#include <dlfcn.h>\n"
        'int main() { return !dlsym(dlopen("libcuda.so", RTLD_LAZY), "nvmlInitWithFlags"); }'
    )
    (folder := tmp_path / "a b").mkdir()
    wrapper = prepare(Build(Framework("torch", "2.13.0", None), MPI, None), ("c++",), "cmake", folder)["CXX"]
    for compiler, code in (("c++", 1), (wrapper, 0)):
        subprocess.run([compiler, tmp_path / "cuda_util.cc", "-ldl", "-o", tmp_path / "opens"], check=True)
        assert subprocess.run([tmp_path / "opens"], env=k80_driver).returncode == code


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "g++-none")
    with pytest.raises(BadInput, match="CXX names 'g\\+\\+-none', which was not found"):
        find_compiler()


def test_a_missing_mpi_header_is_named_before_anything_is_built(shell):
    without_headers = script(shell.folder / "mpicxx", 'exec c++ "$@"')
    refusal = shell.mpibench("install-horovod", env={"MPICXX": without_headers}).refusal()
    assert "cannot build a program with mpi.h" in refusal
    assert not (shell.folder / "cache").exists()


def test_a_compiler_of_another_mpi_is_refused(tmp_path, monkeypatch):
    program = script(tmp_path / "program", "echo MPICH Version: 0.1")
    monkeypatch.setenv("MPICXX", script(tmp_path / "mpicxx", f'cp {program} "$3"'))
    with pytest.raises(BadInput, match=r"builds for 'MPICH Version: 0\.1'"):
        find_mpi()
    monkeypatch.setenv("MPICXX", "mpicxx-none")
    with pytest.raises(BadInput, match="mpicxx-none"):
        find_mpi()


def test_a_source_with_the_wrong_checksum_is_refused(shell):
    (shell.folder / "horovod.tar.gz").write_text("something else")
    assert wheels.SOURCE_SHA256 in shell.mpibench("install-horovod --source horovod.tar.gz").refusal()


def test_a_failed_build_shows_the_compilers_complaint_and_not_pips():
    log = "[ 5%] Building\nops.cc:3:1: error: no such type\n" + "pip's traceback\n" * 20
    assert wheels.first_errors(log).startswith("ops.cc:3:1: error: no such type")


def test_the_check_trains_on_two_ranks_and_fails_if_they_cannot(shell):
    need_modules("torch", "horovod")
    program = (
        "from mpibench.commands.install_horovod import build, check, toolchain as t;"
        "check.check_on_two_ranks(build.Build(t.Framework('torch', '', None), t.find_mpi(), None))"
    )
    shell.run([sys.executable, "-c", program]).ok()
    (shell.folder / "horovod/torch").mkdir(parents=True)
    for name in ("__init__.py", "torch/mpi_lib_v2.so"):
        (shell.folder / "horovod" / name).touch()
    (shell.folder / "horovod/torch/__init__.py").write_text("raise OSError('undefined symbol')")
    assert (
        "Horovod does not load with this torch (undefined symbol)"
        in shell.run([sys.executable, "-c", program]).err
    )


def test_a_cuda_tensorflow_that_does_not_state_its_cuda_is_known_by_its_requirements(monkeypatch):
    requirement = 'nvidia-cuda-runtime-cu12<13.0,>=12.5.82; extra == "and-cuda"'
    monkeypatch.setattr("importlib.metadata.requires", lambda _: ["numpy>=1.26", requirement])
    builds = [
        {"is_cuda_build": True},
        {"is_cuda_build": True, "cuda_version": "12.3"},
        {"is_cuda_build": False},
    ]
    assert [cuda_version(built) for built in builds] == ["12.5", "12.3", None]
