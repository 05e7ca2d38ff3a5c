"""Learning to rank from SVMlight and LETOR files."""
