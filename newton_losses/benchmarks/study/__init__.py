"""Grids of training runs, with tuned controls and paired tests."""
