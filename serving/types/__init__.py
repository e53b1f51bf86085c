"""Types shared between layers: inputs, replies, backend requests and serialized errors."""
