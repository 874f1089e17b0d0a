"""The sizes that were tuned to a CPU or a GPU. None changes a result beyond its rounding."""

import jax

# The entries that a block of a batch may work on in a CPU's cache. An element with more than the second is faster
# alone.
CACHE_ENTRIES, LARGE_ELEMENT = 2**19, 2**15
# What gathering one outcome costs a CPU under `vmap`, in entries of a matrix product.
BATCHED_GATHER = 16
# A product is a half slower on rows that do not fill whole vector registers.
REGISTER = 16
# A GPU waits for the host to read a loop's condition, which takes as long as several small sweeps. So it takes
# this many between two readings: an even number, and a divisor of the block of Anderson acceleration.
GPU_SWEEPS = 6

# The outcomes of an event model that are computed at once: a CPU wants them in its cache, and a GPU wants few
# launches.
CPU_OUTCOMES, GPU_OUTCOMES = 2**18, 2**26
# The events taken at once: on a CPU, enough to make this many outcomes.
CPU_MIN_OUTCOMES, GPU_EVENTS = 2**12, 16
# XLA stores the parts of `step` that all actions share, for each event of a group. Past `GPU_OUTCOMES` pairs, that
# takes gigabytes, so the groups are smaller.
GPU_FEW_EVENTS = 4
# A GPU takes this many outcomes in less time than the host takes to ask it which to skip.
GPU_UNSKIPPED = 2**24

# The episodes that run side by side: a CPU wants them in its cache, and a GPU wants to be full.
CPU_EPISODES, GPU_EPISODES = 2**13, 2**20
# A CPU runs this many seeds at a time, so that their tables and noise stay in its cache. Up to the second number,
# it is faster to run each alone, in a native loop.
CPU_SEEDS, SEEDS_ALONE = 64, 24
# The float32 numbers in a vector register, and the most that seeds side by side may hold in a native loop.
LANES, NATIVE_BYTES = 8, 2**18
# The cache that one core has to itself, and the most that any group of seeds may hold.
CACHE_BYTES, GROUP_BYTES = 2**20, 2**28
# XLA takes an operation for a long one if it may touch a few arrays of this size.
LARGE_ARRAY_BYTES = 2**16
# A learning step takes apart the arrays that have at most this many entries. A wider row is faster whole.
UNROLLED_ENTRIES = 32
# The steps whose noise is drawn at once, and the most numbers in it for all seeds together.
CPU_STEPS, ALONE_STEPS, GPU_STEPS, KERNEL_STEPS, MOST_NOISE = 32, 512, 256, 4096, 2**27
# Mosaic GPU needs Hopper (9) or Blackwell. By compute capability, a block's shared memory, less Mosaic's own share.
SHARED_MEMORY_BYTES = {"9": 220 * 1024, "10": 220 * 1024, "11": 220 * 1024, "12": 92 * 1024}


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"
