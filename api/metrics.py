"""What the Api counts, for Prometheus."""

from ..config.settings import Settings


class Metrics:
    def __init__(self, settings: Settings) -> None:
        self._model = settings.model_name
