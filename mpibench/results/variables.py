"""The environment variables that affect speed, which a result records."""

import re
from collections.abc import Mapping

from mpibench.base.redaction import redact_variables
from mpibench.hardware.accelerators import VENDORS
from mpibench.results.run import RECORD_VARIABLE

_VISIBILITY = [name for vendor in VENDORS for name in vendor.visibility_variables]
_RELEVANT = re.compile(
    r"(NCCL|HOROVOD|GLOO|UCX|FI|PSM[23]|I_MPI|MPICH|OMP|KMP|GOMP|MKL|OPENBLAS|ONEDNN|DNNL|MALLOC)_\w+"
    r"|OMPI_MCA_(btl|pml|mtl|coll|osc)(_\w+)?|OMPI_MCA_mpi_yield_when_idle"
    r"|TF_(ENABLE_\w+|NUM_\w+|XLA_FLAGS|GPU_\w+)|XLA_FLAGS|PYTORCH_(CUDA_)?ALLOC_CONF"
    r"|TORCH_(CUDNN_\w+|ALLOW_\w+|COMPILE_DISABLE|DISTRIBUTED_DEBUG)|TORCHDYNAMO_DISABLE|ATEN_CPU_CAPABILITY"
    r"|TORCH_NCCL_(?!ASYNC_ERROR_HANDLING)\w+|(ACCELERATE|FSDP)_\w+"  # torchrun sets that one by itself
    r"|NVIDIA_TF32_OVERRIDE|THP_MEM_ALLOC_ENABLE|GLIBC_TUNABLES|LD_PRELOAD|LOADEDMODULES|"
    + "|".join([*_VISIBILITY, *(vendor.recorded_variables for vendor in VENDORS)])
)
# Launchers and job scripts set these anew for each launch. The first are those of Slurm's Slingshot plug-in,
# among which is a token of the fabric manager.
_OF_ONE_LAUNCH = (
    r"FI_CXI_(HW)?COLL_(JOB_|MCAST_TOKEN|FABRIC_MGR_URL|ADDRS_PER_JOB|MIN_NODES)|(FI_)?(PSM[23]|OPX)_UUID"
    r"|I_MPI_(INFO|PIN_INFO|PIN_MAPPING|HYDRA)|MPICH_INTERFACE|NCCL_(COMM_ID|HOSTID|\w+_DUMP_FILE)"
    r"|HOROVOD_((LOCAL_|CROSS_)?(RANK|SIZE)|HOSTNAME|GLOO_RENDEZVOUS_)|TORCH_NCCL_DEBUG_INFO_\w+_FILE"
)
# These either change nothing, or count by what came of them.
NEUTRAL_VARIABLES = re.compile(
    "|".join([RECORD_VARIABLE, *_VISIBILITY, _OF_ONE_LAUNCH])
    + "|CUDA_DEVICE_ORDER|OMP_NUM_THREADS|LOADEDMODULES|NCCL_DEBUG"
    + "|NCCL_VERSION"  # a label of NVIDIA's container images, which NCCL does not read
)


def relevant_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns only variables of an allow-list, since result files get published.

    A sweep adds those that it set.
    """
    asked = [RECORD_VARIABLE, *environment.get(RECORD_VARIABLE, "").split(",")]
    wanted = (name for name in sorted(environment) if name in asked or _RELEVANT.fullmatch(name))
    return redact_variables({name: environment[name] for name in wanted})
