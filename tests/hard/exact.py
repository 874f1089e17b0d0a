"""Answers that are exact in each state: elimination without subtraction, in extended precision."""

import numpy as np
from scipy.sparse.csgraph import connected_components

WIDE = np.longdouble


def transitions(model):
    """`[S, A, S]`, with empty rows for terminal states."""
    table = np.zeros((*model.rewards.shape, len(model.rewards)), WIDE)
    np.add.at(table, (*np.indices(model.chances.shape)[:2], model.successors), model.chances.astype(WIDE))
    return table / table.sum(-1, keepdims=True) * ~model.terminal[:, None, None]


class Chain:
    """Solves `x = b + discount * P x`, and its transpose."""

    def __init__(self, matrix, discount, exits=None):
        size = len(matrix)
        exits = np.where(matrix.any(1), 1 - WIDE(discount) if exits is None else exits, 1)
        self.discount = discount
        self.matrix, self.table, self.pivots = (
            matrix,
            np.column_stack([discount * matrix, exits]),
            np.ones(size, WIDE),
        )
        for k in range(size):
            self.pivots[k] = self.table[k, k + 1 :].sum()
            rows = k + 1 + np.flatnonzero(self.table[k + 1 :, k])
            self.table[rows, k + 1 :] += np.outer(
                self.table[rows, k], self.table[k, k + 1 :] / self.pivots[k]
            )

    def solve(self, b, transposed=False):
        table, x = self.table[:, :-1].T if transposed else self.table[:, :-1], np.array(b, WIDE)
        for k in range(len(x)):
            x[k] = (x[k] + table[k, :k] @ x[:k]) / self.pivots[k]
        for k in reversed(range(len(x))):
            x[k] += table[k, k + 1 :] @ x[k + 1 :] / self.pivots[k]
        return x


class Exact:
    def __init__(self, model):
        self.model, self.table = model, transitions(model)
        self.rewards = np.where(model.terminal[:, None] | ~model.allowed, 0, model.rewards).astype(WIDE)

    def weights(self, policy):
        weights = (np.eye(self.rewards.shape[1])[policy] if policy.ndim == 1 else policy).astype(WIDE)
        return weights / weights.sum(1, keepdims=True)

    def matrix(self, policy):
        return (self.weights(policy)[..., None] * self.table).sum(1)

    def chain(self, policy, discount=None):
        if self.model.complements is None or discount is not None:
            return Chain(self.matrix(policy), self.model.discount if discount is None else discount)
        weights = self.weights(policy)
        return Chain(
            ((weights * self.discounts)[..., None] * self.table).sum(1),
            1,
            (weights * self.model.complements).sum(1),
        )

    @property
    def discounts(self):
        return self.model.discount if self.model.complements is None else 1 - self.model.complements

    def earned(self, policy, rewards=None, temperature=0):
        weights = self.weights(policy)
        entropy = -(weights * np.log(np.where(weights > 0, weights, 1))).sum(1) * ~self.model.terminal
        return (weights * (self.rewards if rewards is None else rewards)).sum(1) + temperature * entropy

    def backup(self, values):
        return np.where(self.model.allowed, self.rewards + self.discounts * (self.table @ values), -np.inf)

    def ends(self, policy):
        leaks = (self.weights(policy) * (1 - self.discounts)).any(1)
        reached, matrix = self.model.terminal | leaks, self.matrix(policy) > 0
        while not np.array_equal(reached, further := reached | matrix @ reached):
            reached = further
        return reached

    def optimum(self, policy, temperature=0):
        """The best values, by policy iteration from a policy that ends, and the chain that earns them."""
        repeats = 0
        for _ in range(100):
            chain = self.chain(policy)
            values = chain.solve(self.earned(policy, None, temperature))
            q = self.backup(values)
            if temperature:
                better = self.weights(np.exp((q - q.max(1, keepdims=True)) / temperature))
                # The loss is still linear in a chance that should vanish, so it takes two more steps.
                repeats += np.abs(better - self.weights(policy)).max() < 1e-11
                if repeats > 2:
                    break
            else:
                noise = 4 * np.finfo(WIDE).eps * chain.solve(self.earned(policy, np.abs(self.rewards)))
                better = np.where(q.max(1) - values > noise, q.argmax(1), policy)
                better = better if self.model.discount < 1 else np.where(self.ends(better), better, policy)
                if (better == policy).all():
                    break
            policy = better
        return values, policy, chain

    def chance_to_reach(self, policy, targets):
        matrix, reaching = self.matrix(policy) * ~targets[:, None], targets
        while not np.array_equal(reaching, further := reaching | (matrix > 0) @ reaching):
            reaching = further
        return Chain(matrix * reaching[:, None], 1).solve(targets)

    def best_chance(self, targets, sign, policy=None):
        """The policy's chance, or else the largest. With a sign of -1, it is the smallest."""
        if policy is not None:
            return self.chance_to_reach(policy, targets)
        paid, discount = sign * (self.table @ targets), 1 - WIDE(2.0**-55)
        ending = self.model._replace(
            rewards=paid, discount=discount, terminal=self.model.terminal | targets, complements=None
        )
        return sign * Exact(ending).optimum(np.zeros(len(targets), int))[0] + targets

    def long_run_shares(self, policy):
        """A row for each closed class. A terminal state is one."""
        matrix = self.matrix(policy)
        count, labels = connected_components(matrix > 0, connection="strong")
        rows = []
        for inside in (labels == label for label in range(count)):
            if not matrix[inside][:, ~inside].any():
                within, shares = matrix[inside][:, inside], np.zeros(len(matrix), WIDE)
                # The visits between two returns to the first state.
                visits = Chain(within * (np.arange(inside.sum()) > 0)[:, None], 1).solve(within[0], True)
                shares[inside] = visits / visits.sum() if inside.sum() > 1 else 1
                rows.append(shares)
        return np.array(rows)
