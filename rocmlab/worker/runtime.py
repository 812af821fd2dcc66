from rocmlab.worker.describe import build as build  # TEMPORARY: call "describe.build"
