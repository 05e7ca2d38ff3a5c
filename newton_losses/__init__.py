"""Damped Newton steps on a network's outputs, for any loss."""
