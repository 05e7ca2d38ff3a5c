"""Adapters for other libraries' trainers. Each is imported only on request."""
