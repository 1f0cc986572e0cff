"""One build of Horovod, for one framework: its cache key, its wrappers and its environment."""

import hashlib
import os
import platform
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
from packaging.version import Version

from mpibench.base.processes import search_path
from mpibench.commands.install_horovod.cuda import Cuda, toolkit_headers
from mpibench.commands.install_horovod.toolchain import Framework, Mpi

# Raise one when a change here alters such wheels, so that cached ones are not reused.
_CPU_REVISION, _NCCL_REVISION = 1, 2
_BYTES_PER_COMPILER = 3 * 2**30
_HOROVOD_NAMES = {"torch": "PYTORCH", "tensorflow": "TENSORFLOW"}

# Horovod's GPU code calls a function that TensorFlow 2.22 no longer has. This adds it to a header.
_STREAM_HEADER_PATH = "include/tensorflow/compiler/xla/stream_executor/stream.h"
_STREAM_HEADER = """\
#include_next "tensorflow/compiler/xla/stream_executor/stream.h"
namespace stream_executor::gpu {
inline GpuStreamHandle AsGpuStreamValue(Stream* stream) {
    return static_cast<GpuStreamHandle>(stream->platform_specific_handle().stream);
}
}
"""


# cuda_util.cc opens libcuda.so, a link for developers that many containers lack. The driver is libcuda.so.1.
_DRIVER_HEADER = """\
#include <dlfcn.h>
#include <string.h>
static inline void* dlopen_driver(const char* name, int flags) {
    return dlopen(name && !strcmp(name, "libcuda.so") ? "libcuda.so.1" : name, flags);
}
#define dlopen(...) dlopen_driver(__VA_ARGS__)
"""


@dataclass(frozen=True)
class Build:
    """Frameworks are built apart, so that a CUDA PyTorch can sit beside a CPU TensorFlow."""

    framework: Framework
    mpi: Mpi
    cuda: Cuda | None

    @property
    def key(self) -> str:
        # The paths of MPI and NCCL are baked into the library, so they count as well as the versions.
        revision = _NCCL_REVISION if self.cuda else _CPU_REVISION
        identity = (revision, sys.implementation.cache_tag, platform.machine(), platform.libc_ver(), self)
        digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:12]
        return f"{self.framework.name}-{self.framework.version}-{'nccl' if self.cuda else 'cpu'}-{digest}"


def prepare(build: Build, compiler: tuple[str, ...], cmake: str, folder: Path) -> dict[str, str]:
    """Write the wrappers into `folder`, and return the environment in which pip builds Horovod."""
    python = _script(folder / "python", _python_wrapper(build))
    if build.cuda and build.framework.name == "tensorflow":
        (folder / _STREAM_HEADER_PATH).parent.mkdir(parents=True)
        (folder / _STREAM_HEADER_PATH).write_text(_STREAM_HEADER)
        compiler = (*compiler, f"-I{folder}/include")
    (folder / "driver.h").write_text(_DRIVER_HEADER)
    variables = {
        "PATH": search_path(),
        "CXX": _script(folder / "c++", _compiler_wrapper(build.framework, compiler, folder / "driver.h")),
        "HOROVOD_CMAKE": _script(folder / "cmake", _cmake_wrapper(build, cmake, python)),
        "MAKEFLAGS": f"-j{_jobs()}",
        "HOROVOD_WITH_MPI": "1",
        "HOROVOD_WITHOUT_GLOO": "1",  # slow to build, and its CMake files fail under CMake 4
        "HOROVOD_WITHOUT_MXNET": "1",
    }
    for name, horovod_name in _HOROVOD_NAMES.items():
        variables[f"HOROVOD_{'WITH' if name == build.framework.name else 'WITHOUT'}_{horovod_name}"] = "1"
    variables |= _nccl_variables(build.cuda, folder) if build.cuda else {"HOROVOD_WITHOUT_NVTX": "1"}
    # Leftovers of earlier attempts by hand would contradict these, and make the cache key a lie.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("HOROVOD_")}
    return inherited | variables


def _nccl_variables(cuda: Cuda, folder: Path) -> dict[str, str]:
    (folder / "libnccl.so").symlink_to(cuda.nccl_library)  # NVIDIA's wheel has only libnccl.so.2
    variables = {
        "PATH": os.pathsep.join([f"{cuda.home}/bin", search_path()]),
        "LDFLAGS": f"{os.environ.get('LDFLAGS', '')} -Wl,-rpath,{Path(cuda.nccl_library).parent}",
        "CUDA_HOME": cuda.home,
        "HOROVOD_CUDA_HOME": cuda.home,
        "HOROVOD_GPU_OPERATIONS": "NCCL",
        "HOROVOD_NCCL_INCLUDE": cuda.nccl_include,
        "HOROVOD_NCCL_LIB": str(folder),
        "HOROVOD_NCCL_LINK": "SHARED",
    }
    if cuda.architectures:
        variables["HOROVOD_BUILD_CUDA_CC_LIST"] = ",".join(map(str, cuda.architectures))
    return variables


def _compiler_wrapper(framework: Framework, compiler: tuple[str, ...], driver_header: Path) -> str:
    # Horovod asks for C++14, and the last -std wins. Only .cc files get it: nvcc calls this wrapper too.
    # xla_mpi_ops.cc includes headers that TensorFlow no longer ships; without the macro it is empty.
    # Some files use standard headers without including them, which fails since GCC 13.
    standard = 20 if framework.name == "torch" and Version(framework.version).release >= (2, 14) else 17
    flags = f"-std=c++{standard} -g0 -include string -include cstdint -include stdexcept"
    return f"""\
extra=
for argument; do
    case $argument in
        */xla_mpi_ops.cc) extra="{flags} -UTENSORFLOW_VERSION" ;;
        */cuda_util.cc)
            extra="{flags}"
            set -- -include {shlex.quote(str(driver_header))} "$@" ;;
        *.cc) extra="{flags}" ;;
    esac
done
exec {shlex.join(compiler)} "$@" $extra
"""


def _cmake_wrapper(build: Build, cmake: str, python: str) -> str:
    options = [
        f"-DMPI_CXX_COMPILER={build.mpi.compiler}",
        "-DMPI_CXX_SKIP_MPICXX=ON",
        f"-DPYTHON_EXECUTABLE:FILEPATH={python}",
    ]
    if build.cuda is None:
        options.append("-DCMAKE_CUDA_COMPILER=NOTFOUND")  # a stray nvcc must not break a CPU build
    elif (headers := toolkit_headers(Path(build.cuda.home))) and headers.parent != Path(build.cuda.home):
        options += [f"-DCUDAToolkit_INCLUDE_DIR={headers}", f"-DCMAKE_PREFIX_PATH={headers.parent}"]
    # The first argument is pip's copy of the source. Its FlatBuffers assigns to constant members, which is an
    # error in GCC 15.
    return f"""\
[ "$1" = --build ] && exec {shlex.quote(cmake)} "$@"
header=$1/third_party/flatbuffers/include/flatbuffers/stl_emulation.h
[ -f "$header" ] && sed -i -E 's/const (data_|size_type count_);/\\1;/' "$header"
exec {shlex.quote(cmake)} "$@" {shlex.join(options)}
"""


def _python_wrapper(build: Build) -> str:
    # Horovod has no setting for a CPU build against a CUDA PyTorch: it asks Python, so this answers.
    answer = "" if build.cuda else "case $2 in *'import CUDA_HOME'*) echo False; exit ;; esac\n"
    return f'{answer}exec {shlex.quote(sys.executable)} "$@"\n'


def _script(path: Path, body: str) -> str:
    path.write_text(f"#!/bin/sh\n{body}")
    path.chmod(0o755)
    return str(path)


def _jobs() -> int:
    """At most eight compilers, as a login node is shared, and no more than its memory holds."""
    fit_in_memory = int(psutil.virtual_memory().available // _BYTES_PER_COMPILER)
    return max(1, min(8, len(os.sched_getaffinity(0)), fit_in_memory))
