"""One file for each architecture that `config/families.py` names."""

from .decoder import Decoder
from .llama import Llama

ARCHITECTURES: dict[str, type[Decoder]] = {"llama": Llama}
