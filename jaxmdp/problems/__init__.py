"""Ready-made models."""

from jaxmdp.problems._bus_engine import bus_engine
from jaxmdp.problems._cliff_walking import cliff_walking
from jaxmdp.problems._dyna_maze import dyna_maze
from jaxmdp.problems._forest import forest
from jaxmdp.problems._gambler import gambler
from jaxmdp.problems._garnet import garnet
from jaxmdp.problems._gridworld import gridworld
from jaxmdp.problems._markov_chains import rouwenhorst, tauchen
from jaxmdp.problems._maximisation_bias import maximisation_bias
from jaxmdp.problems._perishable_inventory import perishable_inventory
from jaxmdp.problems._random_walk import random_walk
from jaxmdp.problems._retail_store import retail_store
from jaxmdp.problems._river_swim import river_swim
from jaxmdp.problems._savings import savings
from jaxmdp.problems._tandem_queue import tandem_queue
from jaxmdp.problems._transport_robot import transport_robot

__all__ = [
    "bus_engine",
    "cliff_walking",
    "dyna_maze",
    "forest",
    "gambler",
    "garnet",
    "gridworld",
    "maximisation_bias",
    "perishable_inventory",
    "random_walk",
    "retail_store",
    "river_swim",
    "rouwenhorst",
    "savings",
    "tandem_queue",
    "tauchen",
    "transport_robot",
]
