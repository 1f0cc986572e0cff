import json
import re
import subprocess
import sys

import pytest

from benchmarks.published_layouts.sources import SOURCES
from mpibench import api
from mpibench.cli import main
from mpibench.planning.frameworks import _megatron_layout
from mpibench.planning.gpus import GPUS, known_gpu
from mpibench.planning.models import transformer_of
from mpibench.planning.search import Knowledge, Plan
from mpibench.workload.model_file import load_model_file
from tests.support.runs import planted, save, with_ranks
from tests.support.showcase import comm

H100 = "NVIDIA H100 80GB HBM3"
FIXED = {"gpu": "H100", "sharding": "full", "batch_size": 1, "activation_checkpointing": "none"}
MISTRAL = {
    **{"model_type": "mistral", "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336},
    **{"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": None},
}


def best(model, *sources, **options):
    return api.plan(model, *sources, **options).tables["plans"][0]


@pytest.mark.parametrize("name", ["llama:1b", "llama:7b", "llama:70b", "gpt:small"])
def test_a_plan_counts_the_parameters_and_flops_of_our_own_model(name):
    model, (network,) = transformer_of(name, {}), load_model_file(name).workload({}).networks()
    assert model.parameters == pytest.approx(network.parameters, rel=0.01)
    assert model.flops_per_token * model.context == pytest.approx(3 * network.forward_flops, rel=0.01)


def test_the_first_question_of_a_proposal_is_answered_without_a_framework(tmp_path):
    code = (
        "import sys; from mpibench.cli import main; main(sys.argv[1:]); assert not {'torch', 'mpi4py'} & "
        "{*sys.modules}"
    )
    asked = (
        "plan llama:70b --gpu H100 --nodes 8 --tokens 2T --json --export out --formats md --html plan.html"
    )
    # The shell's Python has loaded the frameworks already.
    found = json.loads(subprocess.check_output([sys.executable, "-c", code, *asked.split()], cwd=tmp_path))
    first, times = found["plans"][0], [row["step_seconds"] for row in found["plans"]]
    assert times == sorted(times)
    assert all(row["fits"] and row["dp"] * row["tp"] * row["pp"] == 64 for row in found["plans"])
    assert first["gpu_hours"] == pytest.approx(2e12 / first["tokens_per_second"] * 64 / 3600)
    assert 0.3 < first["mfu"] < 0.55  # Meta reports 38 to 43% for Llama 3
    assert found["smallest"][0]["nodes"] in (2, 3)  # its states alone fill 1.6 nodes
    proposal = (tmp_path / "out/proposal.md").read_text()
    assert "This is an estimate, and not a measurement" in proposal
    assert "We request 8 nodes (64 H100 GPUs in all)" in proposal
    hours = 1.1 * first["gpu_hours_high"]
    assert f"{hours / 8:,.0f} node-hours, or {hours:,.0f} GPU-hours" in proposal
    assert "--tensor-model-parallel-size" in (tmp_path / "plan.html").read_text()


def test_what_does_not_fit_says_what_would():
    report = api.plan("llama:405b", gpu="A100-80GB", nodes=2)
    assert not any(row["fits"] for row in report.tables["plans"])
    assert "does not fit" in report.findings[0]
    nodes = report.tables["smallest"][0]["nodes"]
    assert f"has {nodes} nodes" in report.findings[1]
    assert [best("llama:405b", gpu="A100-80GB", nodes=n)["fits"] for n in (nodes - 1, nodes)] == [False, True]


def test_a_layout_that_is_named_is_planned_as_it_is_also_if_it_does_not_fit():
    (row,) = api.plan("llama:70b", nodes=1, layout="DP = 2, tp=2 pp=2", **FIXED).tables["plans"]
    assert [row[key] for key in ("dp", "tp", "pp", "vp", "last", "fits")] == [2, 2, 2, 1, None, False]
    assert row["step_seconds_low"] < row["step_seconds"] < row["step_seconds_high"]


@pytest.mark.parametrize("nodes", [1, 3, 7, 12])
def test_the_default_batch_suits_any_number_of_nodes(nodes):
    row = best("llama:8b", gpu="GH200", nodes=nodes, gpus_per_node=4)
    assert row["fits"]
    assert 2**21.5 <= row["global_batch_size"] * 8192 <= 2**22.5


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("llama:8b --layout tp=16", "tp=16 does not divide the model's 8 key and value heads"),
        ("gpt:small --layout dp=2,tp=8", "tp=8 does not divide the model's 12 attention heads"),
        ("llama:8b --layout dp=8,tp=2,pp=4", "dp × tp × pp is 64, but the job has 16 GPUs"),
        ("llama:8b --layout tp=3", "16 GPUs cannot be split with tp=3"),
        ("llama --layout pp=8", "8 chunks of layers, and the model has only 4"),
        ("llama --layout dp=16 --global-batch-size 24", "24 is no multiple of dp × the micro-batch size"),
        ("llama:8b --layout dp=4,pp=4,vp=2 --global-batch-size 24", "interleaving needs a multiple of 4"),
        ("llama --layout cp=2", "unknown --layout key"),
        ("llama --layout tp=2,tp=4", "each key once"),
        ("llama --gpu H1000", "The known ones are V100-16GB, .* add --peak-flops, --gpu-memory"),
        ("llama --gpu V100 --precision bf16", "V100-16GB has no bf16"),
        ("llama --nodes 100000", "the limit is 131,072"),
        ("llama --tokens lots", "such as 2e12 or 2T"),
        ("resnet50", "takes dense transformers: .* rehearse"),
    ],
)
def test_bad_input_names_the_rule(words, message, capsys):
    assert main(["plan", "--gpu", "H100", "--nodes", "2", *words.split()]) == 2
    assert re.search(message, " ".join(capsys.readouterr().err.split()))


@pytest.mark.parametrize(
    ("name", "known"),
    [
        *((H100, "H100"), ("h100", "H100"), ("a100_80gb", "A100-80GB"), ("A100 80G", "A100-80GB")),
        *(("NVIDIA A100-SXM4-40GB", "A100-40GB"), ("AMD Instinct MI250X", "MI250X"), ("gh200", "GH200")),
        *(("NVIDIA H100 PCIe", None), ("A100 1g.10gb", None)),
    ],
)
def test_a_gpu_is_known_by_its_usual_names(name, known):
    assert known_gpu(name) == GPUS.get(known)


def test_a_gpu_that_is_described_is_planned_like_the_known_one():
    described = {"peak_flops": 989.4e12, "gpu_memory": "80GB", "memory_bandwidth": "3.35TB/s"}
    described |= {"node_bandwidth": "450GB/s", "bandwidth": "3200Gbit", "gpu": "New"}
    assert best("llama:8b", nodes=4, **FIXED | described) == best("llama:8b", nodes=4, **FIXED)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_hugging_face_config_gives_its_sizes(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(MISTRAL), encoding)
    model = transformer_of(f"hf:{tmp_path}", {"context": 2048})
    assert (model.parameters, model.context) == (pytest.approx(7_241_732_096, rel=1e-4), 2048)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mixtral"}, "only these dense"),
        ({"hidden_size": "big"}, "width of hf:"),
        ({"vocab_size": None}, "no vocab_size"),
    ],
)
def test_a_config_that_cannot_be_planned_is_refused(tmp_path, capsys, changes, message):
    (tmp_path / "config.json").write_text(json.dumps(MISTRAL | changes))
    assert main(["plan", f"hf:{tmp_path}", "--gpu", "H100", "--nodes", "1"]) == 2
    assert message in capsys.readouterr().err


def test_own_runs_replace_the_published_speed_and_narrow_the_interval(tmp_path, capsys):
    alone = best("llama:1b", nodes=1, global_batch_size=32, layout="dp=8", **FIXED | {"batch_size": 4})
    settings = {"device": "cuda", "precision": "bf16"}
    run = planted(8, 4, 1.5 * alone["step_seconds"], settings=settings, model="llama:1b", sync="fsdp")
    folder = save(tmp_path / "r", with_ranks(run, processor=H100), planted(2))
    options = "--layout dp=32 --batch-size 4 --sharding full --activation-checkpointing none --json"
    rows = []
    for results in ([], [str(folder)]):
        assert main(["plan", "llama:1b", "--gpu", "H100", "--nodes", "4", *results, *options.split()]) == 0
        found = json.loads(capsys.readouterr().out)
        rows.append(found["plans"][0])
    assert rows[1]["step_seconds"] / rows[0]["step_seconds"] == pytest.approx(1.5, rel=0.06)
    wide, narrow = (row["step_seconds_high"] / row["step_seconds_low"] for row in rows)
    assert narrow < wide
    assert "is not used, because it did not run on H100" in str(found["findings"])


def test_a_measured_network_replaces_the_assumed_one(tmp_path):
    slow = with_ranks(comm("", 32, 4, bandwidth=10e9), processor=H100)
    measured = best("llama:8b", save(tmp_path, slow), nodes=4, layout="dp=32", **FIXED)
    stated = best("llama:8b", nodes=4, layout="dp=32", bandwidth="100Gbit", **FIXED)
    assert measured["step_seconds"] == pytest.approx(stated["step_seconds"], rel=0.05)
    assert measured["step_seconds"] > 3 * best("llama:8b", nodes=4, layout="dp=32", **FIXED)["step_seconds"]


def test_the_site_gives_the_gpus_and_its_limits(tmp_path):
    (tmp_path / "site.toml").write_text(
        'gpu_type = "gh200"\ngpus_per_node = 4\nmax_time = "24:00:00"\nmax_nodes = 2'
    )
    findings = " ".join(api.plan("llama:8b", nodes=4, tokens=1e12, site=tmp_path / "site.toml").findings)
    assert re.search("with 16 GH200.*only 2 nodes.*needs about \\d+ jobs", findings)


def test_the_options_for_other_frameworks_describe_the_layout():
    row = best("llama:405b", nodes=64, layout="dp=4,tp=8,pp=16", global_batch_size=256, **FIXED)
    assert "--pipeline-model-parallel-layout 'Et*7|(t*8|)*14,t*7L'" in row["megatron"]
    for words in ("shard_degree 4", "layers_per_stage 8", "last_stage_less_layers 1", "local_batch_size 64"):
        assert words in row["torchtitan"]
    assert _megatron_layout([3, 0]) == "Et*3|L"


def test_a_dry_run_says_which_points_cannot_fit(tmp_path, capsys):
    (tmp_path / "site.toml").write_text('gpu_type = "h100"\ngpus_per_node = 8\ncores_per_node = 64')
    asked = (
        "--model llama:8b --precision bf16 --sync ddp,fsdp --batch-size 1 --ranks 8 --launcher sbatch --json"
    )
    where = ["--site", str(tmp_path / "site.toml"), "--output", str(tmp_path / "out")]
    assert main(["sweep", "--dry-run", "--activation-checkpointing", *where, *asked.split()]) == 0
    (note,) = (
        row["note"] for row in json.loads(capsys.readouterr().out)["notes"] if "estimated" in row["note"]
    )
    assert "sync=ddp" in note


@pytest.mark.parametrize("source", ["SimuMax", "torchtitan"])
def test_the_constants_in_use_give_the_published_runs_that_they_were_fitted_to(corpus, source):
    for case in SOURCES[source](corpus / "layouts"):
        plan = Plan(case.job, case.layout, Knowledge())
        assert plan.step.seconds == pytest.approx(case.seconds, rel=0.35)
        if case.memory_bytes:
            assert sum(plan.memory) == pytest.approx(case.memory_bytes, rel=0.3)
