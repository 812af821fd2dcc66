"""How often luck proves a useless change, and how many runs a search takes. The programs are simulated."""

import random
import statistics

from rocmlab.model.machine import Machine
from tests.investigation.program.test_search import RADEON, StandIn, answer

SEARCHES = 1000


def search(seed, machine, rate, cure):
    draw = random.Random(seed).random
    program = StandIn(lambda chosen: cure not in chosen and draw() < rate, machine)
    return answer(program.search()), len(program.ran)


if __name__ == "__main__":
    for name, machine in (("CPU", Machine()), ("Radeon", RADEON)):
        for rate in (1, 1 / 3):
            found, runs = zip(*(search(seed, machine, rate, "vendor=off") for seed in range(SEARCHES)))
            wrong = sum(cures not in ([], [{"vendor=off"}]) for cures in found)
            false = sum(bool(search(seed, machine, rate, "nothing")[0]) for seed in range(SEARCHES))
            print(
                f"{name}, failing {rate:.0%} of the time: a median of {statistics.median(runs):g} runs, "
                f"{found.count([])} cures missed, {wrong} wrong; with no cure, {false} false proofs"
            )
