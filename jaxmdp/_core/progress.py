"""Long jobs in a plain call: their segments, and their progress bars."""

import contextlib
import time
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(shown: bool, unit: str, total: int | None = None) -> Iterator[Callable[..., None]]:
    """Gives a function of the count so far, and of a remark to show beside it."""
    if not shown:
        yield lambda *_: None
        return
    # Even a bar that is switched off would take time to import, and a lock between processes.
    from tqdm import tqdm

    with tqdm(total=total, unit=f" {unit}", unit_scale=total is not None) as bar:

        def update(count: int, remark: str = "") -> None:
            bar.set_postfix_str(remark, refresh=False)
            bar.update(count - bar.n)

        yield update


def in_segments(
    advance: Callable[[int, int], int | None], total: int, first: int, seconds: float, shortest: int = 1
) -> None:
    """Does a long job in segments of about `seconds` each, between which Python can report and be interrupted.

    `advance(done, length)` does some more. It returns how much is then done, or None if the job is over.
    """
    done: int | None = 0
    length = first
    while done is not None and done < total:
        started, length = time.perf_counter(), min(length, total - done)
        done = advance(done, length)
        # One short timing is unreliable, so a segment grows at most 16-fold.
        length = max(shortest, int(length * min(16, seconds / (time.perf_counter() - started))))
