"""A reader of a model that stays."""

from .replica import Replica

__all__ = ["Replica"]
