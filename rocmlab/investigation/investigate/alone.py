from rocmlab.investigation.investigate.fixing import reproduce_alone

alone = reproduce_alone  # FORWARD
