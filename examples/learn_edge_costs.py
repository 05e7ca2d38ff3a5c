"""Learn what makes a street slow from the routes that drivers take.

A street's cost depends on its features and on the day's rain. We see only one route a day through a networkx
graph, and fit a small network so that its shortest paths are those routes.
"""

import argparse
from functools import partial

import networkx as nx
import torch
from torch import Tensor, nn

from newton_algorithms import FenchelYoungLoss, Graph, shortest_path
from newton_losses import NewtonLoss

TRIPS, BATCH = 40, 16


def build_town() -> nx.Graph:
    town = nx.random_geometric_graph(80, 0.22, seed=1)
    for u, v, street in town.edges(data=True):
        street["weight"] = 10 * torch.dist(*(torch.tensor(town.nodes[node]["pos"]) for node in (u, v))).item()
    return nx.relabel_nodes(town, lambda node: f"corner {node}")


def observe(graph: Graph, streets: Tensor, days: int) -> tuple[Tensor, Tensor]:
    """Each street's slope, mud and rain on each day, and the routes driven between the graph's ends."""
    rain = torch.rand(days, 1, 1).expand(-1, len(streets), -1)
    features = torch.cat([streets.expand(days, -1, -1), rain], -1)
    slope, mud, rain = features.unbind(-1)
    return features, shortest_path(graph.costs.float() * (1 + 3 * slope**2 + 8 * mud * rain), graph)


def main(steps: int) -> None:
    torch.manual_seed(0)
    town = Graph.from_networkx(build_town(), "corner 0", "corner 1")
    streets = torch.rand(len(town.edges), 2)
    ends = torch.randperm(len(town.nodes)).view(TRIPS, 2).tolist()
    trips = [town.between(town.nodes[source], town.nodes[target]) for source, target in ends]
    training, unseen = trips[:30], [(trip, *observe(trip, streets, 50)) for trip in trips[30:]]

    slowness = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1), nn.Softplus())

    def predict(features: Tensor) -> Tensor:
        return town.costs.float() * (1 + slowness(features).squeeze(-1))

    def share_right() -> float:
        right = [(shortest_path(predict(x), trip) == routes).all(-1) for trip, x, routes in unseen]
        return torch.cat(right).float().mean().item()

    def loss(costs: Tensor, routes: Tensor, trip: Graph) -> Tensor:
        return FenchelYoungLoss(partial(shortest_path, graph=trip), sigma=0.05)(costs, routes)

    criterion, optimizer = NewtonLoss(loss), torch.optim.Adam(slowness.parameters(), 0.03)
    print(f"Routes right on unseen trips, before: {share_right():.0%}")
    for step in range(steps):
        trip = training[step % len(training)]
        features, routes = observe(trip, streets, BATCH)
        optimizer.zero_grad()
        criterion(predict(features), routes, trip).backward()
        optimizer.step()
    print(f"Routes right on unseen trips, after:  {share_right():.0%}")
    trip, features, _ = unseen[0]
    print(" → ".join(map(str, trip.route(shortest_path(predict(features[0]), trip)))))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    main(parser.parse_args().steps)
