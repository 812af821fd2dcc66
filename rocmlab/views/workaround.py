# TEMPORARY: use call_search_document(search), and its .view() and .text()
from rocmlab.investigation.search.result import SearchResult
from rocmlab.views.call_search import call_search_document, call_search_headline
from rocmlab.views.view import View


def terminal(search: SearchResult) -> str:
    return call_search_document(search).text()


def view(search: SearchResult) -> View:
    return call_search_document(search).view()


headline = call_search_headline  # FORWARD
