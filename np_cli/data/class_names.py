"""The names of a model's classes."""

from collections.abc import Mapping

_MOST_CLASSES = 2**20


def label_names(id2label: Mapping[str, object], class_count: int | None) -> tuple[str, ...]:
    """The name of each of the model's scores, in their order. `class_count` is their number, where it is known."""
    names = {int(key): str(name) for key, name in id2label.items() if key.isdecimal()}
    by_class = {number: names[key] for key, number in class_numbers(sorted(names), class_count).items()}
    count = max(max(by_class) + 1, class_count or 0) if by_class else 0
    return tuple(by_class.get(number, f"LABEL_{number}") for number in range(count))


def class_numbers(ids: list[int], class_count: int | None) -> dict[int, int]:
    """Which score each of the rising ids of `id2label` names. They may count from 1, or have gaps."""
    if not ids:
        return {}
    if len(ids) == class_count or ids[-1] > _MOST_CLASSES:
        return {key: number for number, key in enumerate(ids)}
    counts_from_one = ids[0] > 0 and ids[-1] == (class_count or max(len(ids), 2))
    return {key: key - counts_from_one for key in ids}
