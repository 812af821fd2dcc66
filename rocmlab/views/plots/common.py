from rocmlab.views.plots.plotly_json import MOST_POINTS as MOST_POINTS  # FORWARD
from rocmlab.views.plots.plotly_json import axis as axis  # FORWARD
from rocmlab.views.plots.plotly_json import escape
from rocmlab.views.plots.plotly_json import figure as figure  # FORWARD

text = escape  # FORWARD
