version: 1
default: smollm2-1.7b

# A model with no `backends` runs on vLLM where there is a GPU and the gpu extra, otherwise on the CPU engine.
models:
  smollm2-135m:
    source: HuggingFaceTB/SmolLM2-135M-Instruct
    backends: &narrow # the hidden size does not fit K-quant blocks, which would fall back to slower formats
      - {kind: vllm}
      - {kind: llamacpp, quantization: q4_0}
  smollm2-360m:
    source: HuggingFaceTB/SmolLM2-360M-Instruct
    backends: *narrow
  smollm2-1.7b:
    source: HuggingFaceTB/SmolLM2-1.7B-Instruct

  # Stronger models, downloaded on first use. Their weights are untested, so evaluate them with `strictserve eval`.
  qwen3-4b: # good at Chinese; about 2.5 GB
    source: Qwen/Qwen3-4B
    backends: [{kind: vllm}, {kind: llamacpp, source: Qwen/Qwen3-4B-GGUF}]
  gemma-3-4b: # about 2.5 GB; vLLM's copy is gated, and needs HF_TOKEN
    source: google/gemma-3-4b-it
    backends: [{kind: vllm}, {kind: llamacpp, source: ggml-org/gemma-3-4b-it-GGUF}]
  gpt-oss-20b: # about 12 GB
    source: openai/gpt-oss-20b
    backends: [{kind: vllm}, {kind: llamacpp, source: ggml-org/gpt-oss-20b-GGUF}]

tasks:
  product:
    description: A shop listing, from a few notes about a product
    prompt: "Describe this product: {{ input }}"
    schema: # or a file, or a class: examples/product.py:ProductInfo
      type: object
      properties:
        product_name: {type: string, minLength: 1, maxLength: 60}
        short_intro: {type: string, minLength: 1, maxLength: 200, description: One sentence for the top of the listing}
        selling_points:
          {type: array, items: {type: string, minLength: 1, maxLength: 100}, minItems: 3, maxItems: 5, description: Short phrases}
        price_range: {type: string, pattern: '^\d{1,7}-\d{1,7}$', description: "Lowest and highest price, joined by a hyphen"}
        sales_rank: {type: string, pattern: '^(高|中|低)$', description: "高 for high sales, 中 for medium, 低 for low"}
        category: {type: string, minLength: 1, maxLength: 40}
      required: [product_name, short_intro, selling_points, price_range, sales_rank, category]
