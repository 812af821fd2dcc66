"""Forwards."""

from rocmlab.diagnosis.advice import SHELLS as SHELLS  # FORWARD
from rocmlab.diagnosis.advice import Action as Action  # FORWARD
from rocmlab.diagnosis.advice import MatchedFailure, SuggestedFix, matched_failure

Fix = SuggestedFix  # FORWARD
Finding = MatchedFailure  # FORWARD
finding_for = matched_failure  # FORWARD
