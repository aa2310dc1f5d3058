"""`replay`: check the input, answer and score every trial, show the scores, and save them."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec

from evaluators.options import Location, Options
from evaluators.run import Run, run_text
from stream import Store
from stream.runtime.progress import log

if TYPE_CHECKING:
    from evaluators.checked import Checked

P = ParamSpec("P")


def _taking(
    options: Callable[P, Options],
) -> Callable[[Callable[..., Run]], Callable[Concatenate[Store | Location, P], Run]]:
    """Gives a function of a store the options' own signature, for `help` and for type checkers."""

    def signed(function: Any) -> Any:
        own = inspect.signature(function)
        parameters = [own.parameters["store"], *inspect.signature(options).parameters.values()]
        function.__signature__ = own.replace(parameters=parameters)
        return function

    return signed


@_taking(Options)
def replay(store: Store | Location, *heads: Any, **options: Any) -> Run:
    """Replay a stream and score each head at each delay. The options are `replay-stream`'s.

    `heads` is one head or a list: specs, learners, neighbour rules, or `Head`s. `cache` is a
    folder, False for none, or True for the store's own (arrays have none).

    >>> from stream import from_arrays
    >>> rows = from_arrays([[1, 0], [0, 1], [2, 0], [0, 3]], ["a", "b", "a", "b"])
    >>> [result.a_T for result in replay(rows, ["knn:k=1", "blind"]).results]
    [0.5, 0.0]
    """
    return run_replay(store, Options(*heads, **options))


def run_replay(
    store: Store | Location, options: Options, show: Callable[[str], None] | None = None
) -> Run:
    from evaluators.checked import check_replay  # It imports numba, which `--help` must not await.

    return run_checked(check_replay(store, options), show)


def run_checked(checked: "Checked", show: Callable[[str], None] | None = None) -> Run:
    """`show` gets the scores before they are saved. Without it, they are logged if that fails."""
    from evaluators.report.sections import build_report
    from evaluators.run_folder import save_run
    from evaluators.running import running

    options = checked.first.options
    with running(checked) as run:
        try:
            if show:
                show(run_text(run))
        finally:  # A closed pipe must not cost the run.
            try:
                if options.out is not None:
                    save_run(run, Path(options.out))
            except (OSError, ValueError):
                if not show:
                    log.error("The run could not be saved. Its scores:\n%s", run_text(run))
                raise
    if options.out is not None and options.report:  # Last, so that nothing is lost if it fails.
        build_report([Path(options.out)], Path(options.out))
    return run
