"""The entry of narrowing, under the name by which the recorder starts it."""

from rocmlab.worker.narrowing.steps import catch_wrong_call

__all__ = ["catch_wrong_call"]
