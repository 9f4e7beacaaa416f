"""Paddle's own AOA engine, for an interpreter that has paddlepaddle and not Tensorweld.

Reads a JSON list of jobs on standard input. For each it prints the seconds the engine took and,
if the job names its outputs, the slices that fill them.
"""

import json
import sys
import time

from paddle.distributed.flex_checkpoint.aoa.aoa_engine import AOAEngine
from paddle.distributed.flex_checkpoint.dcp.sharded_weight import ShardedWeightDesc


def shards(shapes, degree=1):
    """Only the number of distinct offsets matters to the engine."""
    return {
        key: [
            ShardedWeightDesc(key, tuple(shape), tuple(shape), (rank,) * len(shape), "float32")
            for rank in range(degree)
        ]
        for key, shape in shapes.items()
    }


def answer(job):
    source = shards(job["source"], job.get("source_degree", 1))
    outputs = job.get("outputs")
    destination = outputs and shards(outputs, job.get("destination_degree", 1))
    config = {"aoa_statements": job["program"].splitlines()}
    start = time.perf_counter()
    engine = AOAEngine(config, source, destination)
    seconds = time.perf_counter() - start
    tensors = {}
    for key in outputs or ():
        shape = engine.output_vars[key].shape
        found = engine.find_source_slices(key, tuple(slice(0, length) for length in shape))
        tensors[key] = {"shape": shape, "slices": found}
    return {"seconds": seconds, "tensors": tensors}


if __name__ == "__main__":
    answers = [answer(job) for job in json.load(sys.stdin)]
    print(json.dumps(answers, default=lambda span: [span.start, span.stop]))
