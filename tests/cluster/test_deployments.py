"""The files that `cluster init` writes. `bench.py slurm` runs the batch script under Slurm."""

import json
import os
import re
import shlex
import shutil
import subprocess
from importlib import metadata, util
from pathlib import Path

import click
import jsonschema
import kubernetes_validate
import pytest
import yaml
from click.testing import CliRunner
from harness import needs, refused

from raytrain.cli.commands.deploy import init
from raytrain.cluster import source
from raytrain.errors import UsageError

CHECKOUT = Path(__file__).resolve().parents[2]
AWKWARD = """a b'c"d $(touch x) `touch x` ${HOME} $$ \\ #: {{ 1 }} {## é😀"""
CALLS = {
    "docker": "",
    "kuberay": "--image example.com/raytrain:1 --storage s3://bucket/runs",
    "slurm": "--storage /scratch/runs",
    "aws": "--image example.com/raytrain:1 --storage s3://bucket/runs --region eu-west-1 "
    "--ami ami-01234567 --security-group sg-01234567 --instance-profile nodes",
    "mlflow": "--artifacts s3://bucket/mlflow",
}


def call(kind, *more):
    arguments = [kind, *shlex.split(CALLS[kind]), *map(str, more)]
    return CliRunner().invoke(init, arguments, standalone_mode=False, catch_exceptions=False).output


def written(kind, *more):
    name = call(kind, "--force", *more).partition("\n")[0].removeprefix("Wrote ").rstrip(".")
    return Path(name).read_text(encoding="utf-8")


def bash(script):
    return subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True).stdout


def pods(cluster):
    groups = [cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]]
    return [group["template"]["spec"] for group in groups]


def variables(container):
    return {each["name"]: each.get("value") or each["valueFrom"] for each in container["env"]}


@pytest.mark.parametrize("kind", CALLS)
def test_it_writes_one_file_and_replaces_it_only_when_forced(kind):
    steps = call(kind).partition("Next:")[2]
    [file] = Path().iterdir()
    assert file.name in steps
    subprocess.run(["bash", "-n"], input=steps, text=True, check=True)
    text = file.read_text()
    file.write_text("mine")
    with pytest.raises(UsageError, match="--force"):
        call(kind)
    assert file.read_text() == "mine"
    assert written(kind) == text


@pytest.mark.parametrize(
    ("kind", "more", "words"),
    [
        ("kuberay", "--storage runs", "absolute path"),
        ("kuberay", "--storage /runs", "--claim"),
        ("kuberay", "--claim runs", "--claim"),
        ("kuberay", "--min-nodes 5", "--max-nodes only 4"),
        ("kuberay", "--name Mine", "a-z"),
        ("kuberay", "--mlflow http://me:hunter2@host", "without a user"),
        ("kuberay", "--mlflow http://me:a/hunter2@host", "without a user"),
        ("kuberay", "--mlflow postgresql://me:hunter2@host", "http:// or https://"),
        ("slurm", "--storage s3://key:hunter2@bucket", "without a user"),
        ("slurm", "--storage s3://bucket?secret=hunter2", "without a user"),
        ("slurm", "--storage '/a\n#SBATCH --exclusive'", "one line"),
        ("slurm", f"--storage /{'a' * 1000}", "1,000"),
        ("slurm", "--partition 'a --exclusive'", "letters"),
        ("slurm", "--time 6m", "two minutes"),
        ("slurm", "--time 04:00:00", "1h30m"),
        ("aws", "--storage /runs", "s3://"),
        ("aws", "--image 'a; b'", "an image like"),
        ("aws", "--security-group default", "sg-"),
        ("mlflow", "--host 0.0.0.0", "to the world"),
        ("mlflow", "--host 8.8.8.8", "to the world"),
        ("docker", "--source raytrain", "none of them"),
        ("docker", "--source git+https://hunter2@example.com/raytrain", "without a user"),
    ],
)
def test_a_mistake_is_named_and_no_password_is_shown_or_written(kind, more, words):
    with pytest.raises((click.UsageError, UsageError), match=words) as caught:
        call(kind, *shlex.split(more))
    assert "hunter2" not in str(caught.value)
    assert not list(Path().iterdir())


def test_kuberay_has_gpu_workers_a_token_and_no_way_in():
    options = ["--storage", f"/{AWKWARD}", "--claim", "no", "--name", "on", "--gpus", 4]
    cluster, policy = yaml.safe_load_all(written("kuberay", *options, "--max-nodes", 16))
    spec = cluster["spec"]
    head, worker = (pod["containers"][0] for pod in pods(cluster))
    assert (spec["rayVersion"], spec["enableInTreeAutoscaling"]) == (metadata.version("ray"), True)
    assert [spec["workerGroupSpecs"][0][f"{end}Replicas"] for end in ("min", "max")] == [0, 16]
    assert [each["resources"]["limits"].get("nvidia.com/gpu") for each in (head, worker)] == [
        None,
        4,
    ]
    assert variables(head)["RAYTRAIN_AUTOSCALE_TO"] == "gpus=64,cpus=128"
    secret = {"secretKeyRef": {"name": "on-token", "key": "auth_token"}}
    for container in (head, worker, spec["autoscalerOptions"]):
        assert variables(container)["RAY_AUTH_MODE"] == "token"
        assert variables(container)["RAY_AUTH_TOKEN"] == secret
    assert worker["volumeMounts"][0]["mountPath"] == f"/{AWKWARD}"
    assert variables(worker)["RAYTRAIN_STORAGE"] == f"/{AWKWARD}".replace("$", "$$")
    assert spec["headGroupSpec"]["serviceType"] == "ClusterIP"
    own = {"matchLabels": {"ray.io/cluster": "on"}}
    assert policy["spec"]["podSelector"] == own
    assert policy["spec"]["ingress"] == [{"from": [{"podSelector": own}]}]

    assert [each["resources"]["limits"]["cpu"] for each in (head, worker)] == [2, 8]
    draining = int(variables(worker)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
    assert 120 <= draining < pods(cluster)[1]["terminationGracePeriodSeconds"]

    plain, _ = yaml.safe_load_all(written("kuberay", "--gpus", 0))
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}}
    for resource in [policy, *(pod | {"spec": each} for each in pods(cluster) + pods(plain))]:
        kubernetes_validate.validate(resource, kubernetes_validate.latest_version(), strict=True)


def _closed(schema):
    """Kubernetes drops the fields that a CRD does not name, so here they are errors."""
    if isinstance(schema, list):
        return [_closed(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    closed = {"additionalProperties": False} if "properties" in schema else {}
    return closed | {key: _closed(value) for key, value in schema.items()}


@pytest.mark.skipif(
    "KUBERAY_CRD" not in os.environ, reason="KUBERAY_CRD names KubeRay's ray.io_rayclusters.yaml"
)
@pytest.mark.parametrize("more", ["", "--storage /runs --claim runs --mlflow http://mlflow"])
def test_kuberay_fits_its_crd(more):
    crd = yaml.safe_load(Path(os.environ["KUBERAY_CRD"]).read_text())
    [schema] = [each["schema"] for each in crd["spec"]["versions"] if each["name"] == "v1"]
    cluster, _ = yaml.safe_load_all(written("kuberay", *more.split()))
    assert cluster["apiVersion"] == f"{crd['spec']['group']}/v1"
    assert cluster["kind"] == crd["spec"]["names"]["kind"]
    jsonschema.Draft4Validator(_closed(schema["openAPIV3Schema"])).validate(cluster)


@pytest.mark.parametrize("registry", ["example.com", "12.dkr.ecr.eu-west-1.amazonaws.com"])
def test_aws_fits_ray_s_schema_and_opens_nothing(registry):
    options = ["--image", f"{registry}/r", "--storage", f"s3://{AWKWARD}", "--mlflow", "http://m"]
    config = yaml.safe_load(written("aws", *options))
    schema = Path(util.find_spec("ray").origin).parent / "autoscaler/ray-schema.json"
    jsonschema.validate(config, json.loads(schema.read_text()))
    head, spot = (each["node_config"] for each in config["available_node_types"].values())
    assert head["SecurityGroupIds"] == spot["SecurityGroupIds"] == ["sg-01234567"]
    assert "InstanceMarketOptions" not in head
    assert spot["InstanceMarketOptions"] == {"MarketType": "spot"}
    assert (config["auth_mode"], config["setup_commands"]) == ("token", [])
    assert ("--password-stdin" in str(config)) == ("ecr" in registry)
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    for role in ("head", "worker"):
        exports = config[f"{role}_start_ray_commands"][1].rpartition("; ray start")[0]
        assert bash(f"{exports}; printenv RAYTRAIN_STORAGE") == f"s3://{AWKWARD}\n"


@pytest.mark.parametrize(
    ("kind", "gpus"), [("g6.2xlarge", True), ("p5.48xlarge", True), ("c7g.large", False)]
)
def test_aws_workers_get_their_gpus_and_a_watcher_for_the_spot_notice(kind, gpus):
    config = yaml.safe_load(written("aws", "--worker-type", kind))
    assert config["docker"].get("worker_run_options") == (["--gpus all"] if gpus else None)
    watcher = config["worker_start_ray_commands"][-1]
    assert re.fullmatch(
        r"nohup raytrain cluster watch-spot \S+ --notice-url \S+ .* & sleep 2", watcher
    )
    assert "watch-spot" not in str(config["head_start_ray_commands"])


def test_only_the_aws_file_names_the_address_of_the_spot_notice():
    [address] = re.findall(r"--notice-url http://([^/]+)/", written("aws"))
    files = [
        file for part in ("raytrain", "cluster", "tasks") for file in (CHECKOUT / part).rglob("*")
    ]
    naming = [
        f.name for f in files if f.suffix in (".py", ".j2", ".yaml") and address in f.read_text()
    ]
    assert naming == ["aws.yaml.j2"]
    refused("cluster watch-spot 127.0.0.1:1", "Missing option '--notice-url'")


@pytest.mark.parametrize("storage", ["/scratch/runs", f"/{AWKWARD}", "/it’s"])
def test_the_slurm_script_passes_shellcheck(storage):
    needs(shutil.which("shellcheck"), "shellcheck")
    options = ["--storage", storage, "--time", "25h30s", "--save-before", "10m", "--account", "a"]
    script = written("slurm", *options)
    check = subprocess.run(["shellcheck", "raytrain.sbatch"], capture_output=True, text=True)
    assert check.returncode == 0, check.stdout
    request = {line.split()[1] for line in script.splitlines() if line.startswith("#SBATCH")}
    assert {"--time=25:01:00", "--signal=B:USR1@600", "--requeue", "--account=a"} <= request
    settings = script.partition("max_requeues=")[0]
    assert bash(f"{settings}printenv RAYTRAIN_STORAGE") == f"{storage}\n"


def test_mlflow_publishes_one_private_port_and_takes_secrets_from_the_environment():
    services = yaml.safe_load(written("mlflow", "--artifacts", f"s3://{AWKWARD}"))["services"]
    assert [each.get("ports") for each in services.values()] == [None, ["127.0.0.1:5000:5000"]]
    server = services["server"]
    assert "--app-name=basic-auth" in server["command"]
    assert f"=={metadata.version('mlflow')}" in server["build"]["dockerfile_inline"]
    environment = server["environment"] | services["database"]["environment"]
    assert environment["MLFLOW_ARTIFACTS_DESTINATION"] == f"s3://{AWKWARD}".replace("$", "$$")
    secrets = [value for key, value in environment.items() if "PASSWORD" in key or "KEY" in key]
    assert secrets
    assert all(value is None or value.startswith("${") for value in secrets)


def test_an_image_has_the_installed_versions_and_raytrain_from_its_source():
    def installed(*more):
        line = next(each for each in written("docker", *more).splitlines() if '["pip"' in each)
        return json.loads(line.removeprefix("RUN"))[-1]

    assert installed("--source", CHECKOUT) == "raytrain[s3] @ file:///source"
    words = Path("Dockerfile").read_text().split()
    assert f"ray=={metadata.version('ray')}" in words
    assert f"torch=={metadata.version('torch').partition('+')[0]}" in words
    assert {"gcc", "g++"} <= set(words)
    assert not any(word.startswith(("pytest", "transformers")) for word in words)
    Path(wheel := "raytrain-1-py3-none-any.whl").touch()
    assert installed("--source", wheel) == f"raytrain[s3] @ file:///source/{wheel}"
    url = "git+https://example.com/raytrain@v1"
    assert (
        installed("--source", url, "--extra", "transformers")
        == f"raytrain[s3,transformers] @ {url}"
    )
    assert f"transformers=={metadata.version('transformers')}" in Path("Dockerfile").read_text()


def test_the_source_is_by_default_what_was_installed(tmp_path, monkeypatch):
    assert source.installed_source() == source.Source("checkout", str(CHECKOUT))
    monkeypatch.setattr(
        metadata, "distributions", lambda name: [metadata.Distribution.at(tmp_path)]
    )
    record = {"url": "https://example.com/r", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
    (tmp_path / "direct_url.json").write_text(json.dumps(record))
    assert source.installed_source().where == "git+https://example.com/r@abc"
    (tmp_path / "direct_url.json").write_text('{"url": "file:///gone/raytrain-1-py3-none-any.whl"}')
    with pytest.raises(UsageError, match="Give --source"):
        source.installed_source()
