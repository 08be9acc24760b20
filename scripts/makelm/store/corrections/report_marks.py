"""An older report is written anew, which trains and scores nothing."""

from makelm.store.corrections import Correction

CORRECTIONS = [
    Correction(
        "reports-mark-setbacks-and-count-parameters",
        ("report",),
        "its tables lack the models' sizes, and the marks for runs that worsened or differ",
        certain=False,
    )
]
