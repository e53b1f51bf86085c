"""Rules for single JSON tokens. They are non-recursive, so llguidance can compile each to one regex."""
