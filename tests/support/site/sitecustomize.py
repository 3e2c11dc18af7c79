"""Python imports this in every process that the tests start.

With its defaults, a third of a short process's time goes into walking torch and Transformers for garbage: again and
again as they are imported, and several times at the exit.
"""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
