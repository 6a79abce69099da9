"""The names of the pytest plugin's markers."""

NO_LEAKS, PEAK, COMPILES = "elbowroom_no_leaks", "elbowroom_peak", "elbowroom_compiles"
