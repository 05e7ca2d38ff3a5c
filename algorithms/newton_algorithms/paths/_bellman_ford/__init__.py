"""The published relaxation of Bellman-Ford (Petersen et al., 2021)."""
