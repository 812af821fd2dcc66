# TEMPORARY: cli/doctor.py should call report.document().print()
from rocmlab.views.labels import STATUS_BADGES

MARKS = {status: (badge.symbol, badge.text, badge.tone) for status, badge in STATUS_BADGES.items()}
