"""Hands a user's problem to the trainer."""

from dataclasses import replace

from pullback.display.progress import notify
from pullback.display.result import Result, Summary
from pullback.runs.folder import RunFolder
from pullback.runs.tasks.network import train_network
from pullback.runs.tasks.train.config import Config
from pullback.runs.tasks.train.setup import connect, make_model, make_problem, with_digest
from pullback.runs.tasks.train.trained import TrainedProblem


def train_problem(config: Config, folder: RunFolder, resume: bool) -> Result:
    mesh = connect(config.train)  # before the user's code can start JAX
    problem = with_digest(make_problem(config))
    folder.record_data(digest=problem.digest)
    model = make_model(problem, config)
    about = {
        "parameters": model.parameter_count,
        "params": model.params.outline(),
        "state": model.state.outline(),
    }
    model.problem = replace(problem, metadata={**problem.metadata, "problem": about})
    if folder.writable:
        counts = ", ".join(f"{len(data):,} {name}" for name, data in problem.splits.items())
        notify(
            f"{counts} {problem.unit}. "
            f"{model.parameter_count:,} parameters on {mesh.size} device(s)."
        )
    end = train_network(model, config.train, mesh, folder, config.seed, resume)
    if not folder.writable:
        return Summary("Finished; process 0 wrote the run", {"steps": end.step, **end.metrics})
    return TrainedProblem(folder, problem)
