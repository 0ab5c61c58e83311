"""The images on which a model most firmly disagrees with their labels."""

import base64
import contextlib
import io
from collections.abc import Iterable
from html import escape
from typing import NamedTuple

import numpy as np

from imtrain.data.decode import UnreadableImageError, whole
from imtrain.data.formats import to_pillow
from imtrain.data.readers.split import Split
from imtrain.data.transforms import strongest_shrink
from imtrain.results.scores import AnyOutputs, Outputs
from imtrain.results.validation import Validation

MISTAKES = 24
THUMBNAIL = 160


class Mistake(NamedTuple):
    firmness: float
    name: str
    label: str
    verdict: str
    """Such as "taken for"."""
    guess: str
    thumbnail: str
    """A JPEG in base 64."""


def _thumbnail(split: Split, index: int) -> str:
    with contextlib.suppress(UnreadableImageError):  # It may have gone since it was scored.
        picture = split.open(index)
        shrink = strongest_shrink(max(picture.height, picture.width), THUMBNAIL)
        image = to_pillow(picture.region(whole(picture), shrink))
        image.thumbnail((THUMBNAIL, THUMBNAIL))
        image.save(encoded := io.BytesIO(), "JPEG", quality=85)
        return base64.b64encode(encoded.getvalue()).decode()
    return ""


def doubts(outputs: AnyOutputs) -> np.ndarray:
    """For each image: the probability that its label is wrong, or with several, that the most doubtful one is."""
    if isinstance(outputs, Outputs):
        return -np.expm1(-outputs.loss)
    return np.abs(outputs.probabilities - outputs.labels).max(1)


def firmest_mistakes(validation: Validation, classes: list[str]) -> list[Mistake]:
    found, split = validation.outputs, validation.split
    if isinstance(found, Outputs):
        is_wrong, firmness = found.labels != found.predicted, found.confidence
    else:
        is_wrong, firmness = (found.labels != found.predicted).any(1), doubts(found)

    def mistake(n: int) -> Mistake:
        if isinstance(found, Outputs):
            label, verdict, guess = classes[found.labels[n]], "taken for", found.predicted[n]
        else:
            label = ", ".join(classes[c] for c in np.flatnonzero(found.labels[n])) or "without a label"
            guess = np.abs(found.probabilities[n] - found.labels[n]).argmax()
            verdict = "seems to have no" if found.labels[n, guess] else "seems to have"
        index = found.indices[n]
        return Mistake(float(firmness[n]), split.name(index), label, verdict, classes[guess], _thumbnail(split, index))

    wrong = np.flatnonzero(is_wrong & np.isfinite(found.loss))
    return list(map(mistake, wrong[np.argsort(-firmness[wrong], kind="stable")][:MISTAKES]))


def mistake_cards(mistakes: Iterable[Mistake]) -> str:
    def card(each: Mistake) -> str:
        image = f'<img alt="" src="data:image/jpeg;base64,{escape(each.thumbnail)}">' if each.thumbnail else ""
        return (
            f'<figure class="mistake">{image}<figcaption>is <strong>{escape(each.label)}</strong><br>'
            f"{escape(each.verdict)} <strong>{escape(each.guess)}</strong> ({100 * each.firmness:.1f}%)<br>"
            f"<small>{escape(each.name)}</small></figcaption></figure>"
        )

    return f'<div class="row">{"".join(map(card, mistakes)) or "There are none."}</div>'
