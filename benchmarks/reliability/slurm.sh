#!/usr/bin/env bash
# The steps of `bench.py slurm [FOLDER]`, which slurm.py describes.
#
# The nodes are network namespaces joined by veth, with no route to anywhere else. All processes
# are in a PID namespace, and end with this script.
set -euo pipefail
if (($$ != 1)); then
  exec unshare --net --mount --uts --pid --fork --kill-child --mount-proc bash "$0" "$@"
fi

plugins=$(cd "$(dirname "$0")/../../tests/support" && pwd)
mkdir -p "${work:=${1:-$(mktemp -d)}}"
cd "$work"
export HOME=$PWD RAYTRAIN_HOME=$PWD/home SLURM_CONF=$PWD/slurm.conf PYTHONPATH=$plugins
unset GLOO_SOCKET_IFNAME RAYTRAIN_ADDRESS RAYTRAIN_STORAGE MLFLOW_TRACKING_URI
job=(task=toy train.steps=900 train.micro_batches=2 train.precision=fp64 train.eval_every=100)

await() { # WHAT COMMAND...
  local deadline=$((SECONDS + 900))
  until "${@:2}" 2>/dev/null; do
    if ((SECONDS > deadline)) || grep -qs '^Error' slurm-1.out; then
      echo "Never happened: $1. The logs are in $PWD." >&2
      exit 1
    fi
    sleep 1
  done
  echo "${SECONDS}s: $1"
}
shows() { scontrol show job 1 | grep -Eq "$1"; }
both_idle() { [[ $(sinfo --noheader --format='%t %D') == "idle 2" ]]; }

mount -t tmpfs none /run
printf '127.0.0.1 localhost\n10.78.0.1 one\n10.78.0.2 two\n' >hosts
echo 'nameserver 127.0.0.1' >resolv.conf
mount --bind hosts /etc/hosts
mount --bind resolv.conf /etc/resolv.conf
hostname one
ip netns add two
ip link add eth0 type veth peer name eth0 netns two
ip -batch - <<<$'link set lo up\nlink set eth0 up\naddr add 10.78.0.1/24 dev eth0'
ip -netns two -batch - <<<$'link set lo up\nlink set eth0 up\naddr add 10.78.0.2/24 dev eth0'

mkdir /run/munge state spool-one spool-two
echo CgroupPlugin=cgroup/v1 >cgroup.conf # unused, and v2 would need systemd
cat >slurm.conf <<CONF
ClusterName=test
SlurmctldHost=one
SlurmUser=root
AuthInfo=cred_expire=30
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool-%n
SlurmdPidFile=/run/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
MessageTimeout=30
SlurmdParameters=config_overrides
NodeName=one,two CPUs=1 RealMemory=8192
PartitionName=all Nodes=ALL Default=YES
CONF
mungekey --keyfile=/run/munge/key
munged --foreground --force --key-file=/run/munge/key --seed-file=/run/munge/seed &>munged.log &
await "munge listens" test -S /run/munge/munge.socket.2
slurmctld -D &>slurmctld.log &
slurmd -D -N one &>one.log &
nsenter --net=/run/netns/two unshare --uts sh -c 'hostname two && exec slurmd -D -N two' &>two.log &
await "both nodes are idle" both_idle

raytrain cluster init slurm --storage "$PWD/storage" --gpus 0 --cpus 1 --memory 8 --save-before 3m
TOY_SLEEP=0.1 sbatch raytrain.sbatch "${job[@]}"
await "the run trains" grep -Eq '^step [0-9]+ +loss' slurm-1.out
# A limit this near makes Slurm send its notice at its next look, however slow the start was.
scontrol update JobId=1 TimeLimit=$(((SECONDS + 170) / 60))
await "the job is requeued" shows 'Restarts=1'
scontrol update JobId=1 TimeLimit=60
await "the job has completed" shows 'JobState=COMPLETED'

grep -v '^step' slurm-1.out
raytrain submit "${job[@]}" --name unbroken >/dev/null
python - <<'PYTHON'
import json
from pathlib import Path

import psutil


def losses(run):
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [(each["step"], each["train/loss"]) for each in records if "train/loss" in each]


[run] = (path.parent for path in Path("storage").glob("**/run.json"))
ours, theirs = losses(run), losses(Path("home/runs/unbroken"))
attempts = [json.loads(path.read_text()) for path in sorted(run.glob("attempts/*/status.json"))]
assert [(each["status"], each["workers"]) for each in attempts] == [("stopped", 2), ("finished", 2)]
assert [step for step, _ in ours] == [step for step, _ in theirs] == list(range(1, 901))
gap = max(abs(one - other) for (_, one), (_, other) in zip(ours, theirs))
assert gap < 1e-9, gap
assert not [each for each in psutil.process_iter() if each.name().startswith(("ray", "gcs"))]
print(f"Saved, requeued and resumed. The largest gap to an unbroken run's loss is {gap:.1e}.")
PYTHON
