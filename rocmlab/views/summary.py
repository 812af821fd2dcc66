from rocmlab.views.headlines import LONG_SEARCH as LONG_SEARCH  # FORWARD
from rocmlab.views.headlines import MINOR as MINOR  # FORWARD
from rocmlab.views.headlines import headline as headline  # FORWARD
from rocmlab.views.headlines import headline_parts as headline_parts  # FORWARD
from rocmlab.views.headlines import known_among as known_among  # FORWARD
from rocmlab.views.headlines import run_headline, with_gaps
from rocmlab.views.headlines import script_ending as script_ending  # FORWARD
from rocmlab.views.phrases import as_sentence, duration
from rocmlab.views.phrases import count as count  # FORWARD
from rocmlab.views.remarks import EXAMPLE_LOG as EXAMPLE_LOG  # FORWARD

micros = duration  # FORWARD
sentence = as_sentence  # FORWARD
qualified = with_gaps  # FORWARD
verdict = run_headline  # FORWARD
