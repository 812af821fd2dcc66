"""Forwards."""

from rocmlab.diagnosis.prediction import UNKNOWN as UNKNOWN  # FORWARD
from rocmlab.diagnosis.prediction import Prediction as Prediction  # FORWARD
from rocmlab.diagnosis.prediction import difference_from_prediction

surprise = difference_from_prediction  # FORWARD
