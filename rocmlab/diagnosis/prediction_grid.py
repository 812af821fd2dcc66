"""Forwards."""

from rocmlab.diagnosis.prediction import Versions as Versions  # FORWARD
from rocmlab.diagnosis.prediction import builds_named as builds_named  # FORWARD
from rocmlab.diagnosis.prediction import predict_each as predict_each  # FORWARD
