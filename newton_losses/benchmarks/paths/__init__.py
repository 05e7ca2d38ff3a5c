"""The Warcraft benchmark: learn each cell's cost from a map's image, supervised only by shortest paths."""
