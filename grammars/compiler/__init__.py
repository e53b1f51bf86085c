"""Compilation of the schema normal form into the rule tree."""
