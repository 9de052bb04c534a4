"""The sequel, "Playing Dumb", with controls. It is built on the first paper's parts."""
