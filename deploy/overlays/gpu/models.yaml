version: 1
models:
  smollm2-1.7b:
    source: HuggingFaceTB/SmolLM2-1.7B-Instruct
    backends:
      - {kind: vllm, url: "http://vllm:8000", api_key_env: VLLM_API_KEY}
