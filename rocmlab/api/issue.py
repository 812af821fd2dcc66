from rocmlab.share.issue_of_run import issue_for as issue_for  # FORWARD
from rocmlab.share.issue_of_run import issue_markdown as issue_markdown  # FORWARD
from rocmlab.share.issue_of_run import issue_of as issue_of  # FORWARD
