# Sourced by each experiment script. `train FLAGS...` starts train.py. Later flags override earlier ones.
#
#   LAUNCHER        python (default), torchrun, horovodrun, mpirun or srun
#   NPROC           number of processes (default: one per GPU or slot on each host; with srun, the job's tasks)
#   LAUNCHER_ARGS   extra arguments for the launcher, such as the list of hosts
#   IMTRAIN_PYTHON  the Python interpreter (default: the one in .venv, or else python3)
set -eo pipefail  # Not -u: before bash 4.4, an empty array counts as unset.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# Each experiment saves to runs/<script name>, and resumes from there when its script is run again.
save_flags=(--save_dir "$root/runs/$(basename "$0" .sh)" --auto_resume)

# Print the hosts in the launcher's arguments, one per line as `name` or `name slots`. Repeated names are summed.
named_hosts() {
  while [ $# -gt 1 ]; do
    case $1 in
      -H | -host | --host | -hosts | --hosts) tr ',:' '\n ' <<<"$2" ;;
      -f | -hostfile | --hostfile | -machinefile | --machinefile) sed 's/#.*//; s/:/ /; s/ max[-_]slots=[0-9]*//; s/slots=//' "$2" ;;
    esac
    shift
  done | awk 'NF { if (!times[$1]++) order[++count] = $1; slots[$1] += $2 ? $2 : 1; stated[$1] += NF > 1 }
    END { for (n = 1; n <= count; n++) { h = order[n]; print h (stated[h] || times[h] > 1 ? " " slots[h] : "") } }'
}

train() {
  local python=${IMTRAIN_PYTHON:-$root/.venv/bin/python} launcher=${LAUNCHER:-python} start=() more hosts gpus total each first
  [ -n "${IMTRAIN_PYTHON:-}" ] || [ -x "$python" ] || python=python3
  read -r -a more <<<"${LAUNCHER_ARGS:-}"
  case $launcher in torchrun | horovodrun | mpirun)
    hosts=$(named_hosts ${LAUNCHER_ARGS//=/ })
    [[ ! ${LAUNCHER_ARGS:-} =~ (-ppn |-npernode |-N |ppr:)([0-9]+) ]] || each=${BASH_REMATCH[2]}
    if [ -z "${NPROC:-}" ]; then
      gpus=$("$python" -c 'import torch; print(max(1, torch.cuda.device_count()))')
      total=$(awk -v each="$each" -v gpus="$gpus" 'NF { sum += each ? each : $2 ? $2 : gpus } END { print sum + 0 }' <<<"$hosts")
    fi
    if [ "$total" = 0 ]; then
      total=${each:-$gpus}
      [ "$launcher" != mpirun ] || total=$((total * ${SLURM_JOB_NUM_NODES:-1}))  # mpirun finds the job's nodes.
    fi ;;
  esac
  case $launcher in
    python) start=("$python") ;;
    torchrun)
      # Unless the user has configured the rendezvous, use a free port, so that several runs can share the machine.
      [[ ${LAUNCHER_ARGS:-} =~ (master|rdzv)[-_] ]] || more+=(--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1)
      # Without this, torchrun does not pass the rendezvous address to a node that joins later.
      export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=${TORCH_DISABLE_SHARE_RDZV_TCP_STORE:-1}
      start=("$python" -m torch.distributed.run --nproc-per-node "${NPROC:-$gpus}" "${more[@]}") ;;
    horovodrun)
      "$python" -c 'import horovod' 2>/dev/null || { echo "error: Horovod is not installed. Run bash launch/install_horovod.sh" >&2; exit 1; }
      start=("$python" -m horovod.runner.launch -np "${NPROC:-$total}" "${more[@]}" "$python") ;;
    mpirun)
      # Rank 0 runs on the first host.
      read -r first _ <<<"$hosts"
      [[ $first != localhost && $first != 127.* ]] || first=$(hostname)
      [ "$(wc -l <<<"$hosts")" = 1 ] || export MASTER_ADDR=${MASTER_ADDR:-$first}
      local each_node=(-ppn "${gpus:-}")  # MPICH and Intel MPI, which forward the environment themselves.
      if [[ $(mpirun --version 2>&1) =~ Open\ ?(MPI|RTE) ]]; then
        each_node=(--map-by "ppr:${gpus:-}:node" --oversubscribe)
        [ "$(id -u)" != 0 ] || more+=(--allow-run-as-root)
        for name in MASTER_ADDR MASTER_PORT; do [ -z "${!name:-}" ] || more+=(-x "$name"); done
      fi
      # Default to one rank per GPU. Otherwise mpirun would start one per core, or only one per host.
      [[ -n ${NPROC:-}$each || $hosts =~ [[:blank:]][0-9] || ${LAUNCHER_ARGS:-} =~ map-by ]] || more+=("${each_node[@]}")
      # If a rank were bound to one core, all its loader workers would share that core.
      start=(mpirun -np "${NPROC:-$total}" --bind-to none "${more[@]}" "$python") ;;
    # With --kill-on-bad-exit, srun would kill the other ranks when the first one stops, and hide its exit status.
    srun) start=(srun ${NPROC:+--ntasks "$NPROC"} --kill-on-bad-exit=0 --wait 20 "${more[@]}" "$python") ;;
    *) echo "error: unknown LAUNCHER $launcher. Choose python, torchrun, horovodrun, mpirun or srun." >&2; exit 2 ;;
  esac
  exec "${start[@]}" "$root/train.py" "$@"
}
