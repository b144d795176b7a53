"""EnAR: Envision what the picture should show, Attend to where it differs, then Respond."""

from .attend import Attend
from .envision import Envision, Impression
from .prior import Prior
from .respond import EnAR

__all__ = ["Attend", "EnAR", "Envision", "Impression", "Prior"]
