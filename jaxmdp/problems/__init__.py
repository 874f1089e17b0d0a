"""Ready-made models."""

from jaxmdp.problems._garnet import garnet
from jaxmdp.problems._retail_store import retail_store
from jaxmdp.problems._transport_robot import transport_robot

__all__ = ["garnet", "retail_store", "transport_robot"]
