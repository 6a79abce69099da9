"""A planned step, run from its script: the same guarantees as the engine's, for far less work.

Each operator is checked against its line of the script, and no recipe or claim is made. What the
pool would do comes from the plan's schedule. Backward runs bare, with no dispatch mode. At the
first thing that differs, `handover` builds what the engine would have built, and it takes over.

Values that have recipes are the step's *own*: it guards and counts them itself. It also guards
the *weights* that have no cell yet. All others that recipes read, such as batches, are *lent* by
the engine, which keeps their cells.
"""
