from rocmlab.api.workaround import ProgramWorkarounds, search_program

Mended = ProgramWorkarounds  # FORWARD
search_switches = search_program  # FORWARD
