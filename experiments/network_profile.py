"""How much of a step the operations in its profile account for.

    python experiments/network_profile.py [CONFIG ...]

The operations are summed as the profiler timed them, and the step is timed without the profiler.
"""

import sys

import pullback as pb

if __name__ == "__main__":
    for config in sys.argv[1:] or ["transformer", "lenet5"]:
        print(profile := pb.profile(config))
        own = profile.to_dict()
        operations, step = own["traced_operations_ms"], own["step_ms"]
        print(f"{config}: operations {operations:.3g} ms, {operations / step:.0%} of {step:.3g} ms")
