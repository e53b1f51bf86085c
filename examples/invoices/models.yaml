version: 1
models:
  smollm2-1.7b:
    source: HuggingFaceTB/SmolLM2-1.7B-Instruct
tasks:
  invoice:
    description: The vendor, date, order and total of an invoice
    schema: schema.py:Invoice
    system: You read the invoices that are sent to Tern Cafe.
    max_tokens: 120
