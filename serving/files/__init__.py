"""Readers and writers for text files, tables and documents. Format libraries are imported lazily."""
