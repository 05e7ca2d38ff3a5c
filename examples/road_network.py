"""Learn the cost of every arc of a road network from trips.

We know each street's length, and see the routes of 3,000 trips, each with its own origin and destination. One
vector of costs serves them all, and the labels are sparse, so memory follows the network and the routes.
"""

import argparse
import time

from newton_algorithms import FenchelYoungLoss, RouteLoss, shortest_path
from newton_losses.benchmarks.paths.roads import learn_costs, random_ends, road_network, share_optimal


def main(nodes: int, steps: int) -> None:
    roads = road_network(nodes)
    observed, unseen = random_ends(roads, 3000, seed=1), random_ends(roads, 2000, seed=2)
    print(roads.graph)
    print(f"{'lengths alone':14} {share_optimal(roads, roads.graph.costs, unseen):.1%} of new trips optimal")
    for name, loss in (
        ("RouteLoss", RouteLoss()),
        ("Fenchel-Young", FenchelYoungLoss(shortest_path, sigma=0.1)),
    ):
        learn_costs(roads, loss, observed[:, :1], steps=1)  # loads the kernels
        start = time.process_time()
        costs = learn_costs(roads, loss, observed, steps)
        seconds = time.process_time() - start
        print(f"{name:14} {share_optimal(roads, costs, unseen):.1%} after {seconds:.2f} s of CPU time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    main(arguments.nodes, arguments.steps)
