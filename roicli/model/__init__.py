"""The network, its weights file and the ways to run it."""
