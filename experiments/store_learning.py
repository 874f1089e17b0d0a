"""Q-learning on the retail store, over many seeds: its error, and the value that its policy loses."""

import jax
import numpy as np
from figures import panels, save
from matplotlib import ticker

import jaxmdp
from jaxmdp import plot

STEPS = 3_000_000
store = jaxmdp.problems.retail_store()
error, loss = jaxmdp.q_error(store), jaxmdp.policy_loss(store)
learned = jaxmdp.q_learning(
    jax.random.split(jax.random.key(0), 128),
    store,
    STEPS,
    record=lambda q: {"largest error in Q": error(q), "value lost by the policy": loss(q)},
    record_at=jaxmdp.log_spaced(STEPS, 40)[15:],
    progress=True,
)

figure, axes = panels(2)
for ax, (name, curves) in zip(axes, learned.records.items()):
    plot.bands(learned.record_steps, curves, ax=ax).set(xscale="log", yscale="log", ylabel=name)
    ax.yaxis.set(major_locator=ticker.LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter="")
    print(f"Median {name} after {STEPS:,} steps: {np.median(curves[:, -1]):.2f}")
print("Policy of the first seed:", learned.policy[0])
save(figure, "store_learning")
