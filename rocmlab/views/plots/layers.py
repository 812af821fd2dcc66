from rocmlab.views.plots.answer import answer_plots as answer_plots  # FORWARD
