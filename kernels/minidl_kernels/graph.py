"""What a back end provides if it can record its work."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager


class Graph(ABC):
    """Work that a device writes down once, and can then repeat on the same arrays."""

    @abstractmethod
    def recording(self) -> AbstractContextManager[None]:
        """Meanwhile nothing is computed. New arrays are scratch space, which each launch reuses."""

    @abstractmethod
    def paused(self) -> AbstractContextManager[None]:
        """Work as usual for a moment, in the middle of recording."""

    @abstractmethod
    def launch(self) -> None: ...
