version: 1
models:
  smollm2-1.7b:
    source: HuggingFaceTB/SmolLM2-1.7B-Instruct
    backends:
      - {kind: llamacpp, threads: 4}
