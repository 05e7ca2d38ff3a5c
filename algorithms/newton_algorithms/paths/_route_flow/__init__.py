"""Route flow (Dial, 1971): the mean of all routes that lead away from the source, weighted by cost."""
