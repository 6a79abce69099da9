"""What to keep, evict and recompute. Plain Python: no framework is imported here."""
