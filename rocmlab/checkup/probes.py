from rocmlab.checkup.toolchain_checks import run_probe as run_probe  # FORWARD
