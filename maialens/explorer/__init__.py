"""The explorer: a live board. It calls the public API and draws; it has no analysis of its own."""
