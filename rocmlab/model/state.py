from rocmlab.model.status import FAIL_ON as FAIL_ON  # FORWARD
from rocmlab.model.status import NOTHING_CHECKED as NOTHING_CHECKED  # FORWARD
from rocmlab.model.status import OWN_ERROR as OWN_ERROR  # FORWARD
from rocmlab.model.status import Status, status_of
from rocmlab.model.status import parse_fail_on as parse_fail_on  # FORWARD

Standing = Status  # FORWARD
standing_of = status_of  # FORWARD
