from collections.abc import Mapping
from pathlib import Path

from rocmlab.investigation.investigate.answer import Answer
from rocmlab.views.answer.document import FILES as FILES  # FORWARD
from rocmlab.views.answer.document import LAST_RUN as LAST_RUN  # FORWARD
from rocmlab.views.answer.document import TENSORS as TENSORS  # FORWARD
from rocmlab.views.answer.document import Attachments, answer_document, answer_remarks, lines_for_terminal
from rocmlab.views.view import View


def view(
    answer: Answer, files: Mapping[str, Path], attachments: Attachments
) -> View:  # TEMPORARY: answer_document
    return answer_document(answer, files, attachments).view()


def terminal(
    answer: Answer, files: Mapping[str, Path], attachments: Attachments
) -> str:  # TEMPORARY: the same
    return answer_document(answer, files, attachments).text()


Handouts = Attachments  # FORWARD
five_lines = lines_for_terminal  # FORWARD
remarks = answer_remarks  # FORWARD
