"""AlphaZero (Silver et al., 2018) for tic-tac-toe and Connect Four, with many games searched at once.

    python examples/alphazero.py tic-tac-toe
    python examples/alphazero.py connect-four --opponent DIR

DIR is a run on PettingZoo's Connect Four. Without one, the opponent plays at random.
"""

from __future__ import annotations

import argparse
import time
from collections import deque
from collections.abc import Callable

import numpy as np

import minitensor as mt
from minitensor.optim import Adam

EXPLORATION = 1.5  # c in the PUCT rule
ROOT_NOISE = 0.25  # the share of Dirichlet noise in the root's prior, in self-play
OPENING_MOVES = 4  # half of these are random in self-play, so that it also learns boards that it would avoid
BATCH_SIZE = 256
KEPT_ROUNDS = 8  # of self-play, to learn from

Player = Callable[[np.ndarray], np.ndarray]  # from boards to moves


class Rules:
    """Put `length` pieces in a row. On a flat board, 1 is the player to move, −1 the other, and 0 empty."""

    def __init__(self, rows: int, columns: int, length: int, has_gravity: bool) -> None:
        self.shape = (rows, columns)
        self.cells = rows * columns
        self.moves = columns if has_gravity else self.cells
        self.length = length
        self.has_gravity = has_gravity

        lines = []
        for row, column in np.ndindex(rows, columns):
            for down, right in [(0, 1), (1, 0), (1, 1), (1, -1)]:
                places = [(row + down * step, column + right * step) for step in range(length)]
                if all(0 <= r < rows and 0 <= c < columns for r, c in places):
                    lines.append(np.isin(range(self.cells), [r * columns + c for r, c in places]))
        self.lines = np.array(lines, np.float32).T  # (cells, lines)

    def legal(self, boards: np.ndarray) -> np.ndarray:
        return boards[..., : self.moves] == 0  # with gravity, those cells are the top row

    def play(self, boards: np.ndarray, moves: np.ndarray) -> np.ndarray:
        """The next boards, as the other player sees them."""
        games = np.arange(len(boards))
        cells = moves
        if self.has_gravity:
            empty_cells = (boards.reshape(-1, *self.shape)[games, :, moves] == 0).sum(axis=1)
            cells = (empty_cells - 1) * self.shape[1] + moves
        following = -boards
        following[games, cells] = -1
        return following

    def outcome(self, boards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Whether each game is over, and its result for the player to move: −1 for a loss, or else 0."""
        has_lost = (boards @ self.lines == -self.length).any(axis=1)
        return has_lost | ~self.legal(boards).any(axis=1), -has_lost.astype(np.float32)

    def mirrored(self, rows: np.ndarray) -> np.ndarray:
        """Boards, or numbers for each move, with left and right exchanged."""
        return rows.reshape(len(rows), -1, self.shape[1])[:, :, ::-1].reshape(rows.shape)


class Network:
    """One MLP gives a logit for each move, and last the value for the player to move."""

    def __init__(self, rules: Rules, width: int) -> None:
        self.rules = rules
        self.layers = mt.MLP([2 * rules.cells, width, width, rules.moves + 1])
        self.optimizer = Adam(self.layers.parameters(), lr=2e-3)
        self.policy_loss = mt.CrossEntropyLoss()
        self.value_loss = mt.MSELoss()
        self.learn = mt.capture(self.learn)

    @staticmethod
    def features(boards: np.ndarray) -> np.ndarray:
        return np.concatenate([boards == 1, boards == -1], axis=1).astype(np.float32)

    def predict(self, boards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The priors (games, moves), and the values (games,)."""
        output = self.layers.predict(mt.Tensor(self.features(boards))).numpy()
        logits = np.where(self.rules.legal(boards), output[:, :-1], -1e9)
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True), output[:, -1].clip(-1, 1)

    def learn(self, features: mt.Tensor, visit_shares: mt.Tensor, values: mt.Tensor) -> mt.Tensor:
        output = self.layers(features)
        loss = self.policy_loss(output[:, :-1], visit_shares) + self.value_loss(output[:, -1:], values)
        gradients = [self.policy_loss.compute_gradient(), self.value_loss.compute_gradient()]
        self.layers.compute_gradient(mt.concat(gradients, axis=1))
        self.optimizer.step()
        return loss


class Trees:
    """A search tree for each game, as arrays (games, nodes, ...). Simulation n may add node n."""

    def __init__(self, network: Network, roots: np.ndarray, simulations: int) -> None:
        self.network = network
        self.rules = network.rules
        nodes = (len(roots), simulations + 1)
        edges = (*nodes, self.rules.moves)
        self.boards = np.zeros((*nodes, self.rules.cells), np.float32)
        self.values = np.zeros(nodes, np.float32)  # for the player to move
        self.is_over = np.zeros(nodes, bool)
        self.children = np.zeros(edges, np.int64)  # 0 until there is one
        self.priors = np.zeros(edges, np.float32)
        self.visits = np.zeros(edges, np.float32)
        self.value_sums = np.zeros(edges, np.float32)
        self.expand(np.arange(len(roots)), 0, roots)

    def expand(self, games: np.ndarray, node: int, boards: np.ndarray) -> None:
        priors, values = self.network.predict(boards)
        is_over, results = self.rules.outcome(boards)
        self.boards[games, node] = boards
        self.priors[games, node] = priors
        self.values[games, node] = np.where(is_over, results, values)
        self.is_over[games, node] = is_over

    def select(self, games: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        """PUCT: the move with the highest Q + c · P · √N / (1 + n)."""
        visits = self.visits[games, nodes]
        mean_values = self.value_sums[games, nodes] / np.maximum(visits, 1)
        all_visits = visits.sum(axis=1, keepdims=True)
        bonus = EXPLORATION * self.priors[games, nodes] * np.sqrt(all_visits + 1) / (1 + visits)
        is_legal = self.rules.legal(self.boards[games, nodes])
        return np.where(is_legal, mean_values + bonus, -np.inf).argmax(axis=1)

    def simulate(self, new_node: int) -> None:
        """Walk down every tree to a new board or a finished game, and carry its value back up."""
        count = len(self.boards)
        leaves = np.zeros(count, np.int64)
        new_boards = np.zeros((count, self.rules.cells), np.float32)
        games = np.arange(count)  # those that are still walking down
        path = []
        while len(games):
            nodes = leaves[games]
            moves = self.select(games, nodes)
            path.append((games, nodes, moves))
            is_new = self.children[games, nodes, moves] == 0
            at = games[is_new], nodes[is_new]
            new_boards[games[is_new]] = self.rules.play(self.boards[at], moves[is_new])
            self.children[(*at, moves[is_new])] = new_node
            leaves[games] = self.children[games, nodes, moves]
            games = games[~is_new & ~self.is_over[games, leaves[games]]]

        if len(grown := np.flatnonzero(leaves == new_node)):
            self.expand(grown, new_node, new_boards[grown])
        values = self.values[np.arange(count), leaves]
        for games, nodes, moves in reversed(path):
            values[games] = -values[games]  # one player's gain is the other's loss
            self.visits[games, nodes, moves] += 1
            self.value_sums[games, nodes, moves] += values[games]


def search(
    network: Network, boards: np.ndarray, simulations: int, random: np.random.Generator | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Each move's share of the root's visits, and the root's mean value. With `random`, it explores."""
    trees = Trees(network, boards, simulations)
    if random is not None:
        noise = random.dirichlet(np.ones(network.rules.moves), len(boards))
        trees.priors[:, 0] = (1 - ROOT_NOISE) * trees.priors[:, 0] + ROOT_NOISE * noise
    for node in range(1, simulations + 1):
        trees.simulate(node)
    return trees.visits[:, 0] / simulations, trees.value_sums[:, 0].sum(axis=1) / simulations


def draw(weights: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A move for each row, in proportion to its weights."""
    return (weights / random.exponential(size=weights.shape)).argmax(axis=1)


def self_play(
    network: Network, games: int, simulations: int, random: np.random.Generator
) -> list[np.ndarray]:
    """The boards of some whole games, and for each board the targets of the policy and the value."""
    rules = network.rules
    boards = np.zeros((games, rules.cells), np.float32)
    playing = np.arange(games)
    results = np.zeros(games, np.float32)  # for the first player
    turns = []
    sign = 1  # 1 while the first player is to move
    while len(playing):
        shares, values = search(network, boards, simulations, random)
        turns.append((playing, sign, boards, shares, values))
        if len(turns) <= OPENING_MOVES:
            is_random = random.random((len(boards), 1)) < 0.5
            shares = np.where(is_random, rules.legal(boards), shares)
        boards = rules.play(boards, draw(shares, random))
        sign = -sign
        is_over, result = rules.outcome(boards)
        results[playing] = sign * result
        boards = boards[~is_over]
        playing = playing[~is_over]

    # Exploring moves make a game's result noisy, so the value learns the mean of it and the search's value.
    examples = [
        (boards, shares, (sign * results[playing] + values) / 2)
        for playing, sign, boards, shares, values in turns
    ]
    boards, shares, values = map(np.concatenate, zip(*examples, strict=True))
    return [
        np.concatenate([boards, rules.mirrored(boards)]),
        np.concatenate([shares, rules.mirrored(shares)]),
        np.concatenate([values, values])[:, None].astype(np.float32),
    ]


def train(network: Network, rounds: int, games: int, simulations: int, random: np.random.Generator) -> None:
    recent: deque[list[np.ndarray]] = deque(maxlen=KEPT_ROUNDS)
    began = time.perf_counter()
    for number in range(1, rounds + 1):
        recent.append(self_play(network, games, simulations, random))
        boards, shares, values = map(np.concatenate, zip(*recent, strict=True))
        updates = max(4 * len(recent[-1][0]) // BATCH_SIZE, 200)
        for rows in random.integers(len(boards), size=(updates, BATCH_SIZE)):
            loss = network.learn(network.features(boards[rows]), shares[rows], values[rows])
        if number % 5 == 0:
            print(f"round {number}: loss {loss.item():.3f}, {time.perf_counter() - began:.0f} s", flush=True)


def losses_to_any_opponent(rules: Rules, player: Player) -> tuple[int, int]:
    """Play every reply to every move, from both sides. Returns the games lost, and all the games."""
    lost = 0
    total = 0
    for is_players_turn in (True, False):
        boards = np.zeros((1, rules.cells), np.float32)
        while len(boards):
            if is_players_turn:
                boards = rules.play(boards, player(boards))
            else:
                games, moves = np.nonzero(rules.legal(boards))
                boards = rules.play(boards[games], moves)
            is_players_turn = not is_players_turn
            is_over, results = rules.outcome(boards)
            total += is_over.sum()
            if is_players_turn:
                lost += (results < 0).sum()
            boards = boards[~is_over]
    return lost, total


def match(rules: Rules, players: list[Player], games: int, random: np.random.Generator) -> np.ndarray:
    """The first player's wins, draws and losses. Each player's first move is random, so that games differ."""
    counts = np.zeros(3, np.int64)
    boards = np.zeros((games, rules.cells), np.float32)
    turn = 0
    while len(boards):
        moves = draw(rules.legal(boards), random) if turn < 2 else players[turn % 2](boards)
        boards = rules.play(boards, moves)
        is_over, results = rules.outcome(boards)
        counts[2 * (turn % 2)] += (results < 0).sum()
        counts[1] += (is_over & (results == 0)).sum()
        boards = boards[~is_over]
        turn += 1
    return counts


def trained_player(path: str, rules: Rules) -> Player:
    """A policy of PettingZoo's Connect Four, which sees its own pieces and then the other player's."""
    policy = mt.load_policy(path)

    def player(boards: np.ndarray) -> np.ndarray:
        planes = np.stack([boards == 1, boards == -1], axis=2).reshape(-1, *rules.shape, 2)
        return policy({"observation": planes, "action_mask": rules.legal(boards)})

    return player


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("game", choices=["tic-tac-toe", "connect-four"])
    parser.add_argument("--opponent", metavar="DIR")
    parser.add_argument("--rounds", type=int, default=20, help="of self-play and learning")
    parser.add_argument("--simulations", type=int, default=200, help="for each move, after training")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    mt.seed(args.seed)
    random = np.random.default_rng(args.seed)

    is_small = args.game == "tic-tac-toe"
    rules = Rules(3, 3, 3, has_gravity=False) if is_small else Rules(6, 7, 4, has_gravity=True)
    opponent = trained_player(args.opponent, rules) if args.opponent else None
    network = Network(rules, width=64 if is_small else 256)
    train(network, args.rounds, games=128 if is_small else 512, simulations=40, random=random)

    def alphazero(boards: np.ndarray) -> np.ndarray:
        return search(network, boards, args.simulations)[0].argmax(axis=1)

    def at_random(boards: np.ndarray) -> np.ndarray:
        return draw(rules.legal(boards), random)

    if is_small:
        lost, total = losses_to_any_opponent(rules, alphazero)
        print(f"against every possible opponent, it loses {lost} of {total} games")
        return
    opponent = opponent or at_random
    as_first = match(rules, [alphazero, opponent], 100, random)
    as_second = match(rules, [opponent, alphazero], 100, random)
    wins, draws, losses = as_first + as_second[::-1]
    print(f"in 200 games: {wins} wins, {draws} draws, {losses} losses")


if __name__ == "__main__":
    main()
