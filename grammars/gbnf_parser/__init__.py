"""User-supplied GBNF: parsing, validation, and splitting into lexemes for llguidance."""
