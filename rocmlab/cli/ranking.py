# TEMPORARY: call run.document().print()
from rocmlab.model.record import RunRecord


def print_ranking(run: RunRecord) -> None:
    from rocmlab.views.ranking import ranking_document

    ranking_document(run).print()
