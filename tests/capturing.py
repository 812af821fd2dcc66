"""`rocmlab.capture`, on a pool that is warm already."""

from rocmlab.api.results import Capture
from rocmlab.investigation.capture.steps import capture_session
from rocmlab.investigation.program.session import Session
from rocmlab.views.capture_notes import CAPTURE_WORDING


def captured(pool, program, options, **settings):
    """The settings are the further arguments of `capture_session`."""
    with Session(program, yes=True) as session:
        return Capture(**vars(capture_session(pool, session, options, CAPTURE_WORDING, **settings)))
