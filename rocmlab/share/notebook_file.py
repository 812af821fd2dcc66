from rocmlab.share.notebook_page import export_saved as export_saved  # FORWARD
from rocmlab.share.notebook_page import read_notebook as read_notebook  # FORWARD
