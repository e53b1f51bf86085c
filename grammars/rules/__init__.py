"""The rule tree: construction, traversal, and serialization for each grammar engine."""
