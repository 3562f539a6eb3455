"""Progress bars."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(shown: bool, total: int, unit: str) -> Iterator[Callable[..., None]]:
    """Gives `advance(count, added=0)`, where `added` is new work. A hidden bar imports nothing."""
    if not shown:
        yield lambda count, added=0: None
        return
    from tqdm.auto import tqdm

    with tqdm(total=total, unit=unit) as bar:

        def advance(count: int, added: int = 0) -> None:
            bar.total = (bar.total or 0) + added
            bar.update(count)

        yield advance
