"""Learn what makes a street slow from the routes that drivers take.

A street's cost depends on its features and on the day's rain. We see only one route a day through a networkx
graph, and fit a small network so that its shortest paths are those routes.
"""

import argparse

import networkx as nx
import torch
from torch import Tensor, nn

from newton_algorithms import FenchelYoungLoss, Graph, shortest_path
from newton_losses import NewtonLoss

BATCH = 16


def build_town() -> nx.Graph:
    town = nx.random_geometric_graph(80, 0.22, seed=1)
    for u, v, street in town.edges(data=True):
        street["weight"] = 10 * torch.dist(*(torch.tensor(town.nodes[node]["pos"]) for node in (u, v))).item()
    return nx.relabel_nodes(town, lambda node: f"corner {node}")


def observe(town: Graph, streets: Tensor, days: int) -> tuple[Tensor, Tensor, Graph]:
    """For each day: each street's slope, mud and rain, and the route driven between that day's ends."""
    ends = torch.randint(len(town.nodes), (2, days)).tolist()
    trips = town.between(*([town.nodes[number] for number in numbers] for numbers in ends))
    rain = torch.rand(days, 1, 1).expand(-1, len(streets), -1)
    features = torch.cat([streets.expand(days, -1, -1), rain], -1)
    slope, mud, rain = features.unbind(-1)
    return features, shortest_path(town.costs.float() * (1 + 3 * slope**2 + 8 * mud * rain), trips), trips


def main(steps: int) -> None:
    torch.manual_seed(0)
    town = Graph.from_networkx(build_town())
    streets = torch.rand(len(town.edges), 2)
    new_features, new_routes, new_trips = observe(town, streets, 500)
    slowness = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1), nn.Softplus())

    def predict(features: Tensor) -> Tensor:
        return town.costs.float() * (1 + slowness(features).squeeze(-1))

    def share_right() -> float:
        return (shortest_path(predict(new_features), new_trips) == new_routes).all(-1).float().mean().item()

    criterion = NewtonLoss(FenchelYoungLoss(shortest_path, sigma=0.05, dims=1))
    optimizer = torch.optim.Adam(slowness.parameters(), 0.03)
    print(f"Routes right on unseen trips, before: {share_right():.0%}")
    for _ in range(steps):
        features, routes, trips = observe(town, streets, BATCH)
        optimizer.zero_grad()
        criterion(predict(features), routes, trips).backward()
        optimizer.step()
    print(f"Routes right on unseen trips, after:  {share_right():.0%}")
    print(" → ".join(new_trips.route(shortest_path(predict(new_features), new_trips))[0]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    main(parser.parse_args().steps)
