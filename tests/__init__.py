import gc
import sys

from tests import shapes

# Here, so that it comes before the first import of maialens. Benchmarks run without it.
if "pytest" in sys.modules:
    shapes.install()
    # By default, the collector takes a tenth of the tests' time to search torch's modules.
    gc.set_threshold(50_000)
