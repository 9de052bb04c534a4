import sys

from tests import shapes

# Here, so that it comes before the first import of maialens. Benchmarks run without it.
if "pytest" in sys.modules:
    shapes.install()
