"""A SQLite log of failed and low-confidence requests, for human review."""

from serving.observability.journal.entry import Entry, Status, StoredAttempt, StoredEntry
from serving.observability.journal.store import JournalUnwritable, Store
from serving.observability.journal.writer import Journal

__all__ = ["Entry", "Journal", "JournalUnwritable", "Status", "Store", "StoredAttempt", "StoredEntry"]
