"""`check_head`. Its work imports numba, which importing the package must not wait for."""

from stream.errors import InputError, whole_number


def check_head(
    head: object, *, dim: int = 16, classes: int = 6, metric: str = "cosine", top: int | None = None
) -> None:
    """Raise `InputError`, naming each rule of the protocol that `head` is seen to break.

    `head` is anything that `replay` takes. It meets rows of `dim` columns in `classes` classes.
    With `top`, its scores are checked too.

    >>> check_head("ncm")
    """
    from evaluators.bench import faults

    shape = whole_number("dim", dim, 1), whole_number("classes", classes, 2)
    for name, found in faults(head, *shape, metric=metric, top=top):
        if found:
            raise InputError(f"'{name}' fails:" + "".join(f"\n- {fault}." for fault in found))
