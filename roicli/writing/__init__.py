"""Records, drawings and features out to files and terminals."""
