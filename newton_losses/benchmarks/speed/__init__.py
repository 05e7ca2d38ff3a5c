"""Each operation timed beside its peer."""
