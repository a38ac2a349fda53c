"""What a detector returns, as arrays, JSON records and drawings."""
