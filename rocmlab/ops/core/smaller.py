from rocmlab.ops.core.simplify import AxisChanges, ShrinkableNumber, ShrinkRules, shrinkable_numbers
from rocmlab.ops.core.simplify import with_groups as with_groups  # FORWARD
from rocmlab.ops.core.simplify import without_a_dimension as without_a_dimension  # FORWARD

Changes = AxisChanges  # FORWARD
Knob = ShrinkableNumber  # FORWARD
Smaller = ShrinkRules  # FORWARD
knobs_of = shrinkable_numbers  # FORWARD
