"""Ready-made models."""

from jaxmdp.problems._bus_engine import bus_engine
from jaxmdp.problems._cliff_walking import cliff_walking
from jaxmdp.problems._forest import forest
from jaxmdp.problems._gambler import gambler
from jaxmdp.problems._garnet import garnet
from jaxmdp.problems._gridworld import gridworld
from jaxmdp.problems._markov_chains import rouwenhorst, tauchen
from jaxmdp.problems._perishable_inventory import perishable_inventory
from jaxmdp.problems._retail_store import retail_store
from jaxmdp.problems._savings import savings
from jaxmdp.problems._tandem_queue import tandem_queue
from jaxmdp.problems._transport_robot import transport_robot

__all__ = [
    "bus_engine",
    "cliff_walking",
    "forest",
    "gambler",
    "garnet",
    "gridworld",
    "perishable_inventory",
    "retail_store",
    "rouwenhorst",
    "savings",
    "tandem_queue",
    "tauchen",
    "transport_robot",
]
