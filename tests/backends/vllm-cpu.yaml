# An entry of `backends` that launches vLLM's CPU build, once scripts/test-vllm has installed it.
kind: vllm
# `vllm serve` looks for a distribution named vllm, which this build is not.
command: [.venv-vllm/bin/python, -m, vllm.entrypoints.openai.api_server, --model]
context: 1024
stall_seconds: 180
# A processor with no instructions for bfloat16 is slower with it.
args: [--dtype=float32, --max-num-seqs=4, --kv-cache-memory-bytes=268435456, --enforce-eager]
