#!/bin/bash
# The 64-GPU recipe as a script to edit. Submit it from the checkout, with asyncrl on your path:
#   sbatch examples/train.sbatch
# The nodes download nothing, so name local copies of the model and the data below.
#SBATCH --job-name=asyncrl
#SBATCH --time=24:00:00
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
#SBATCH --signal=B:USR1@900
#SBATCH --output=slurm-%j.log
#SBATCH --open-mode=append
#SBATCH --requeue

run=$PWD/runs/math-7b
settings=(
    configs/qwen2.5-math-7b-64gpu.yaml
    run.dir="$run"
    model.path="$HOME/models/Qwen2.5-Math-7B"
    data.train="$HOME/data/dapo-math-17k.parquet"
    data.eval="$HOME/data/aime.parquet"
)
step=(srun --overlap --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_PER_TASK")
asyncrl=(asyncrl)
export HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1

# Ray's token and address. When this folder goes, Ray ends on every node.
rm -rf "$run/.ray-$SLURM_JOB_ID"-*  # from before a requeue, if Slurm killed this script
mkdir -p "$run" && meeting=$(mktemp -d "$run/.ray-$SLURM_JOB_ID-XXXXXX") || exit 1
trap 'rm -rf "$meeting"' EXIT
trap 'scancel --signal=USR1 "$SLURM_JOB_ID"' USR1 TERM  # to the steps: the driver saves and exits

"${step[@]}" "${asyncrl[@]}" slurm-task ray "$meeting" "${settings[@]}" &
ray=$!
"${step[@]}" --nodes=1 --ntasks=1 --relative=0 \
    "${asyncrl[@]}" slurm-task train "$meeting" "${settings[@]}" &
driver=$!
while kill -0 $driver 2>/dev/null; do wait $driver; done  # a trap cuts a wait short
wait $driver
code=$?

rm -rf "$meeting"
timeout 60 tail --pid=$ray --sleep-interval=0.2 --follow /dev/null
if [ $code = 75 ]; then  # stopped by a signal. Go on, unless that came from scancel.
    for _ in 1 2 3 4 5; do
        state=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) || { sleep 5; continue; }
        [ "$state" = RUNNING ] || break
        scontrol requeue "$SLURM_JOB_ID" && exit 0
    done
fi
exit $code
