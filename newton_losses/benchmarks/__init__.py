"""Benchmarks and the command line: the only code that uses both packages."""
