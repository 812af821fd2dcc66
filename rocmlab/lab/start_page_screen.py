from rocmlab.lab.start_page import advice_after

lead_after = advice_after  # FORWARD
