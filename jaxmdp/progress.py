"""Progress bars."""

import contextlib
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
