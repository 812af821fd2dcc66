from rocmlab.engine.interpreter import LAB_VARIABLE, read_remembered_python, remember_python
from rocmlab.engine.interpreter import lab_folder as lab_folder  # FORWARD

LAB = LAB_VARIABLE  # FORWARD
read = read_remembered_python  # FORWARD
write = remember_python  # FORWARD
