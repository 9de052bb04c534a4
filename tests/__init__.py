from tests import shapes

# Here, so that it comes before the first import of maialens.
shapes.install()
