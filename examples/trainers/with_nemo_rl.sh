#!/bin/sh
# Train under NeMo RL. Further arguments are NeMo RL's own overrides.
#   NEMO_RL_DIR=/opt/nemo-rl sh with_nemo_rl.sh calculator grpo.max_num_steps=100
set -eu
export NEMO_RL_DIR="${NEMO_RL_DIR:-/opt/nemo-rl}"
env=${1:?Name an environment, such as calculator.}
shift
out=$PWD/runs/nemo-rl
port=${PORT:-8765}

pentagym serve "$env" --protocol nemo-gym --out "$out" --port "$port" &
server=$!
trap 'kill "$server" 2>/dev/null' EXIT
until curl --silent --fail --noproxy '*' --output /dev/null "http://127.0.0.1:$port/readyz"; do
    kill -0 "$server" 2>/dev/null || exit 1
    sleep 1
done

cd "$NEMO_RL_DIR"
uv run python examples/nemo_gym/run_grpo_nemo_gym.py --config "$out/nemo-rl.yaml" "$@"
