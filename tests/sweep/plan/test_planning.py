"""From an experiment to its points, commands and scripts."""

import shlex
import sys
from pathlib import Path

import pytest

from mpibench.base.bundled import bundled_files
from mpibench.base.units import slurm_seconds
from mpibench.commands.acceptance_options import acceptance_options
from mpibench.config.comm import SITE_PROFILE
from mpibench.schedulers.machine import Machine
from mpibench.schedulers.target import Target
from mpibench.sweep.plan.programs.comm import Comm
from tests.support.gpus import K80

EXPERIMENT = """\
repeats = 2
[run]
model = "fcn5"
steps = 30
[sweep]
ranks = [1, 8]
batch_size = [128, 1024]
"""
SITE = """\
account = "a b"
time = "10"
cores_per_node = 4
mpi_plugin = "pmix"
[targets.k80]
partition = "gpu"
gpu_type = "k80"
gpus_per_node = 4
cores_per_gpu = 1
modules = ["cuda/11"]
wrapper = ["apptainer", "exec", "my image.sif"]
python = "python3"
[targets.cpu]
"""


def columns(planned, *keys):
    return [tuple(row[key] for key in keys) for row in planned["points"]]


def launcher_words(row):
    words = shlex.split(row["command"])
    return " ".join(words[: words.index(sys.executable)])


def test_axes_are_crossed_and_repeats_interleaved(plan):
    planned = plan(EXPERIMENT)
    assert columns(planned, "model", "framework", "ranks", "threads", "batch_size") == [
        ("fcn5", "torch", ranks, 1, batch) for ranks in (1, 8) for batch in (128, 1024)
    ]
    assert [launch["repeat"] for launch in planned["launches"]] == [1] * 4 + [2] * 4
    assert len({launch["result"] for launch in planned["launches"]}) == 8


def test_flags_a_file_and_that_file_saved_on_windows_plan_the_same(plan):
    expected = plan(EXPERIMENT, "--output", "o")["launches"]
    assert (
        plan(b"\xef\xbb\xbf" + EXPERIMENT.replace("\n", "\r\n").encode(), "--output", "o")["launches"]
        == expected
    )
    flags = [
        "--repeats=2",
        "--model=fcn5",
        "--steps=30",
        "--ranks=1,8",
        "--batch-size=128,1024",
        "--output=o",
    ]
    assert {each["result"] for each in plan(None, *flags)["launches"]} == {
        each["result"] for each in expected
    }
    assert columns(plan(EXPERIMENT, "--global-batch-size", 64, "--ranks", 2), "ranks", "batch_size") == [
        (2, 32)
    ]


def test_points_can_be_listed_and_excluded_and_variables_swept(plan):
    experiment = """
    [sweep]
    ranks = [1, 2, 3]
    env.NCCL_ALGO = ["Ring", "Tree"]
    [[points]]
    sync = "ddp"
    [[points]]
    framework = "tensorflow"
    [[exclude]]
    ranks = [2, 3]
    env.NCCL_ALGO = "Tree"
    [[exclude]]
    framework = "tensorflow"
    ranks = 3
    """
    found = [
        (row["framework"][:2], row["ranks"], row["env"]["NCCL_ALGO"][0]) for row in plan(experiment)["points"]
    ]
    assert " ".join("".join(map(str, each)) for each in found) == "to1R to1T to2R to3R te1R te1T te2R"


@pytest.mark.parametrize(
    ("flags", "layout"),
    [
        ("--ranks 6", (6, 2, 4, 1)),
        ("--ranks 4 --threads 2", (4, 2, 2, 2)),
        ("--ranks 4 --nodes 2", (4, 2, 2, 1)),
        ("--nodes 3 --ranks-per-node 2", (6, 3, 2, 2)),
        ("--nodes 2 --target k80", (8, 2, 4, 1)),
        ("--gpus 0,2 --target k80", (2, 1, 2, 1)),
        ("--jobs 3", (3, 1, 3, None)),
    ],
)
def test_ranks_fill_nodes_unless_told_otherwise(plan, flags, layout):
    planned = plan(None, "--launcher", "srun", *flags.split(), site=SITE)
    assert columns(planned, "ranks", "nodes", "ranks_per_node", "threads") == [layout]


def test_a_global_batch_is_rounded_to_what_the_ranks_can_share(plan):
    assert columns(plan(None, "--ranks=1,3", "--global-batch-size=1024"), "batch_size") == [(1024,), (342,)]


def test_srun_asks_for_exclusive_nodes_and_whole_cores_unless_told_otherwise(plan):
    def words(*flags, site="cores_per_node = 8"):
        return launcher_words(plan(None, "--launcher=srun", *flags, site=site)["points"][0])

    size = "srun --ntasks=2 --nodes=1 --ntasks-per-node=2"
    assert (
        words("--ranks=2")
        == f"{size} --cpus-per-task=1 --hint=nomultithread --export=ALL,SLURM_PMIX_FENCE=ring "
        "--kill-on-bad-exit --exclusive"
    )
    assert words("--ranks=2", "--shared", site="whole_cores = false\ncores_per_node = 8") == (
        f"{size} --cpus-per-task=1 --export=ALL,SLURM_PMIX_FENCE=ring --kill-on-bad-exit"
    )
    assert words("--ranks=2", "--threads=1,2") == (
        f"{size} --cpu-bind=none --cpus-per-task=4 --export=ALL,SLURM_PMIX_FENCE=ring "
        "--kill-on-bad-exit --exclusive"
    )


@pytest.mark.parametrize(
    "hosts", ["a slots=2\nb slots=2 max_slots=4\n", "# mine\r\na:2\r\nb:2", "a\na\nb\nb\n"]
)
@pytest.mark.parametrize(
    ("mpi", "words"),
    [("openmpi", "--bind-to none --host a:2,b:2"), ("mpich", "-bind-to none -ppn 2 -hosts a,b")],
)
def test_mpirun_takes_either_kind_of_host_file(plan, tmp_path, hosts, mpi, words):
    (tmp_path / "hosts").write_text(hosts)
    (row,) = plan(None, "--ranks=4", "--hostfile=hosts", site=f'mpi = "{mpi}"')["points"]
    assert f"mpirun -n 4 {words}" in row["command"]
    assert "needs 3 nodes" in plan(None, "--ranks=5", "--hostfile=hosts")


def test_the_sbatch_script_is_as_written_here(plan, tmp_path):
    planned = plan(None, "--launcher=sbatch", "--target=k80", "--ranks=8", "--repeats=1", site=SITE)
    ((job,), (launch,)) = planned["jobs"], planned["launches"]
    stem = launch["result"].removesuffix(".h5")
    assert job["script"].splitlines() == [
        "#!/bin/bash --login",
        *(
            f"#SBATCH {word}"
            for word in (f"--job-name={job['name']}", "--nodes=2", "--gres=gpu:k80:4", "--time=12")
        ),
        *(f"#SBATCH {word}" for word in ('--account="a b"', "--partition=gpu", "--mem=0", "--exclusive")),
        *("#SBATCH --output=/dev/null", "#SBATCH --no-requeue"),
        f"exec >>{tmp_path}/results/sweep/jobs/{job['name']}.log 2>&1",
        "trap 'exit 3' USR1 TERM  # start no further step",
        "",
        "(",
        "{ module load cuda/11",
        "} || exit",
        "exec srun --ntasks=8 --nodes=2 --ntasks-per-node=4 --cpus-per-task=1 --hint=nomultithread "
        "--gres=gpu:k80:4 --mpi=pmix --time=10 --export=ALL,SLURM_PMIX_FENCE=ring "
        "--kill-on-bad-exit apptainer exec 'my image.sif' python3 "
        f"-m mpibench.train --hardware=k80 --device=cuda --threads=1 --output={stem}.h5",
        f") >>{stem}.log 2>&1",
        f"echo $? >{stem}.exit",
    ]


def test_each_node_count_and_target_gets_a_job_and_long_jobs_are_split(plan):
    def steps(site):
        jobs = plan(None, "--launcher=sbatch", "--ranks=1,2,8", "--target=cpu,k80", site=site)["jobs"]
        return [job["script"].count("exec srun") for job in jobs]

    assert steps(SITE) == [6, 6, 3, 3]
    assert steps('max_time = "45"\n' + SITE) == [4, 2, 4, 2, 3, 3]


def test_a_result_is_reused_only_while_it_matches(plan, tmp_path):
    def result(*flags, site="cores_per_node = 4"):
        return plan(None, "--launcher=srun", "--ranks=2", *flags, site=site)["launches"][0]["result"]

    same = [
        result(),
        result("--repeats=5"),
        result("--time=5", "--account=other"),
        result("--launcher=sbatch"),
    ]
    assert len(set(same)) == 1
    (tmp_path / "net.py").write_text("a = 1")
    changed = [result(flag) for flag in ("--steps=9", "--env=A=1", "--shared", "--nodes=2", "--model=net.py")]
    changed += [result(site='cores_per_node = 4\nmodules = ["x"]'), result("--command=python net.py")]
    (tmp_path / "net.py").write_text("a = 2")
    changed += [result("--model=net.py"), result("--command=python net.py")]
    assert len({same[0], *changed}) == 1 + len(changed)


@pytest.mark.parametrize(
    ("experiment", "message"),
    [
        ("[sweep]\nrank = [1]", "e.toml, [sweep]: unknown key 'rank'. Did you mean 'ranks'?"),
        ("[run]\nbatch-size = 1", "Did you mean 'batch_size'?"),
        ("[swep]", "Did you mean 'sweep'?"),
        ("[run]\nsteps = '30'", "[run]: steps cannot be '30': Expected `int`, got `str`"),
        ("[run]\nranks = [1, 2]", "belong under [sweep]"),
        ("[sweep]\nranks = 2", "must be a list"),
        ("[sweep]\nranks = []", "[sweep]: ranks is empty"),
        ("[sweep]\nsync = ['horovd']", "Did you mean 'horovod'?"),
        ("[sweep]\nmodel = ['lenet', 'lenett']", "the point model=lenett: unknown model"),
        ("[run]\nmodel = 'gpt'\ndataset = 'mnist'", "does not fit"),
        (
            "[run]\nsync = 'ddp'\n[sweep]\nframework = ['torch', 'tensorflow']",
            "does not exist for tensorflow",
        ),
        ("[run]\nranks = 1\n[sweep]\nranks = [2]", "ranks is in [sweep], and also in [run]"),
        ("[run]\nranks = 1\nnodes = 2", "needs 1 node, not 2"),
        ("[run]\nranks = 8\nglobal_batch_size = 9", "even by rounding"),
        ("[run]\nenv = { 'A B' = '1' }", "not the name of an environment variable"),
        ("[sweep]\nenv.OMP_NUM_THREADS = [1, 2]", "is set by the key threads"),
        ("[run]\nprecision = 'tf32'", "exists only on GPUs"),
        ("[run]\ntarget = 'k80'", "needs a site profile"),
        ("[run]\nthreads = 5", "needs 5 cores on a node, but the default partition has 4"),
        ("[run]\nranks = 1\n[[exclude]]\nranks = 1", "leaves no point"),
        ("repeats = 0\n[run]\nranks = 1", "repeats cannot be 0"),
        ("[run]\nranks = 1\nranks = 2", "at line 3"),
        ("", "sets nothing"),
        (f"[sweep]\nseed = {list(range(101))}\nranks = {list(range(1, 101))}", "10,100 points"),
        ("#" * (2**20 + 1), "limit of 1 MiB"),
        ("[run]".encode("utf-16"), "not UTF-8"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_experiments_are_refused_with_the_file_and_the_key(plan, experiment, message):
    refusal = plan(experiment, "--launcher=srun", site="cores_per_node = 4")
    assert message in refusal
    assert "e.toml" in refusal


@pytest.mark.parametrize(
    ("site", "message"),
    [
        ("acount = 'x'", "site.toml: unknown key 'acount'. Did you mean 'account'?"),
        ("[targets.a]\ngpus_per_node = 'four'", "site.toml, [targets.a]: gpus_per_node cannot be 'four'"),
        ("time = '2h'", "Write it as Slurm does"),
        ('account = "a\\nrm -rf x"', "account cannot be"),
    ],
)
def test_bad_site_profiles_are_refused(plan, site, message):
    assert message in plan(EXPERIMENT, site=site)


def test_different_hardware_is_never_run_on_the_same_nodes_under_two_names(plan):
    assert "Use --launcher sbatch" in plan(None, "--target=cpu,k80", "--launcher=mpirun", site=SITE)


def test_slurms_times_are_read():
    times = ["30", "1:30", "1:00:05", "2-3", "2-3:04", "2-3:04:05"]
    assert list(map(slurm_seconds, times)) == [1800, 90, 3605, 183_600, 183_840, 183_845]


@pytest.mark.parametrize("name", bundled_files("launch/experiments", ".toml"))
def test_every_shipped_experiment_plans_in_full_and_shrinks_or_names_its_hardware(plan, name, monkeypatch):
    Path("k80.txt").write_text(K80)
    wired = ["--topology=k80.txt", "--target=k80"] * (name == "topology")
    full = plan(None, name, "--site=gpu-cluster", "--launcher=sbatch", *wired)
    assert full["jobs"]
    laptop = Machine("this machine", 1, 4, 8, 0, ("localhost",))
    monkeypatch.setattr("mpibench.schedulers.machine.this_machine", lambda: laptop)
    quick = plan(None, name, "--quick")
    if name == "gpus":
        assert "needs GPUs, but this machine has none" in quick
    else:
        assert 1 <= len(quick["launches"]) <= 12 < len(full["launches"])
        assert all(row.get("dataset", "images") == "images" and row["nodes"] == 1 for row in quick["points"])
        assert quick["notes"]


@pytest.mark.parametrize("name", ["apptainer", "gpu-cluster", "workstations"])
def test_every_shipped_site_profile_plans(plan, name, tmp_path):
    (tmp_path / "hosts.txt").write_text("node1 slots=16\n")
    assert (
        len(plan(EXPERIMENT, f"--site={name}", *["--launcher=sbatch"] * (name != "workstations"))["points"])
        == 4
    )


def test_inside_an_allocation_the_grant_counts_and_not_the_nodes(plan, monkeypatch):
    listing = "g1|gpu|2|8|32|ib|gpu:4|9000\ng2|gpu|2|8|32|ib|gpu:4|9000\n"
    monkeypatch.setattr("mpibench.schedulers.slurm.ask_slurm", lambda *_: listing)
    for name, value in {"JOB_ID": "1", "JOB_CPUS_PER_NODE": "8(x2)", "GPUS_ON_NODE": "2"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    for flags, per_node in ((["--ranks=8"], 4), (["--ranks=4", "--device=cuda"], 2)):
        assert columns(plan(None, "--launcher=srun", *flags), "nodes", "ranks_per_node") == [(2, per_node)]


@pytest.mark.parametrize(("hosts", "layout"), [("a\nb\nc\nd", (3, 2)), ("a:3\nb:16", (2, 3))])
def test_host_files_without_slots_or_with_unequal_ones_get_even_layouts(plan, tmp_path, hosts, layout):
    (tmp_path / "hosts").write_text(hosts)
    assert columns(plan(None, "--ranks=6", "--hostfile=hosts"), "nodes", "ranks_per_node") == [layout]


def test_a_refused_point_names_its_file_if_it_has_one(plan):
    assert plan("[run]\nmodel = 'lenett'").startswith("mpibench: error: e.toml: the point")
    assert plan(None, "--model", "lenett").startswith("mpibench: error: the point")


def test_acceptance_leaves_out_the_pairs_of_a_node_with_one_gpu(plan):
    site = "gpus_per_node = 1\ncores_per_node = 8"
    planned = plan(None, "acceptance", "--nodes=1,4", "--launcher=sbatch", "--repeats=1", site=site)
    assert sorted(point["ranks"] for point in planned["points"]) == [1, 1, 4, 4, 4, 4]
    assert "comm=pairs nodes=1 is left out" in str(planned["notes"])
    assert "two ranks or more" in plan('[run]\ncomm = "pairs"\nnodes = 1', "--launcher=sbatch", site=site)


def test_an_unknown_value_is_refused_with_the_known_ones(plan):
    assert "the values are sizes, pairs, devices" in plan('[run]\ncomm = "DEVICES"')


def test_a_sweep_tells_its_ranks_that_the_bandwidth_of_the_profile_is_that_of_one_card(plan):
    site = 'gpus_per_node = 8\ncores_per_node = 96\nexpected_bandwidth = "400Gbit"'
    planned = plan(None, "acceptance", "--nodes=4", "--launcher=sbatch", "--repeats=1", site=site)
    assert str(planned["points"]).count("--expect-of-site") == 2
    given = {"expect": "400Gbit", "expect_of_site": True, "site": None, "strict": False}
    assert acceptance_options(given)["expected_from"] == SITE_PROFILE


def test_a_sweep_on_the_cpus_of_gpu_nodes_does_not_start_a_rank_for_each_gpu():
    machine = Machine("the partition", gpus=4, cores=16, sockets=2)
    found = {
        kind: Comm().settings({"comm": kind, "nodes": 4}, Target(), machine)[0]["ranks_per_node"]
        for kind in ("pairs", "devices")
    }
    assert found == {"pairs": 1, "devices": 2}


def test_acceptance_pairs_every_gpu_of_a_node_but_one_rank_of_a_cpu_node(plan):
    for site, ranks in (("gpus_per_node = 8\ncores_per_node = 96", 32), ("cores_per_node = 96", 4)):
        planned = plan(None, "acceptance", "--nodes=4", "--launcher=sbatch", "--repeats=1", site=site)
        assert [point["ranks"] for point in planned["points"] if "--pairwise" in str(point)] == [ranks]
