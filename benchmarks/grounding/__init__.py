"""Counts misread and invented numbers and dates: `python -m benchmarks.grounding`.

The workload is 320 short financial documents in ten locales, original and model-labelled. Its two splits,
`development` and `held-out`, share no template. Labels are the values that each document was rendered from.
"""
