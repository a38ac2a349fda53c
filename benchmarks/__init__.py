"""Speed and memory, measured beside other runtimes. See docs/speed.md."""
