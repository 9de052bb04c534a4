"""Does a network look ahead? The figures of squares, heads and the probe of Jenner et al. (2024).

python examples/look_ahead.py MODEL PUZZLES.csv.zst [--weak MODEL] [--out look-ahead.png]
"""

import argparse
import copy

import matplotlib.pyplot as plt
import numpy as np
import torch

import maialens as ml

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=ml.load_model)
parser.add_argument("puzzles")
parser.add_argument("--weak", type=ml.load_model, help="keep only puzzles that it gets wrong")
parser.add_argument("--read", type=int, default=30_000, help="how many puzzles to read")
parser.add_argument("--patch", type=int, default=500, help="how many of them to corrupt and patch")
parser.add_argument("--out", default="look-ahead.png")
model, weak = (args := parser.parse_args()).model, args.weak

# Keep the puzzles that the model solves, and whose third move lands away from the first move.
puzzles = ml.Positions.from_file(args.puzzles, elo=1900, max_positions=args.read)
puzzles = puzzles[[len(line) > 2 and line[2][2:4] not in line[0] for line in puzzles.solutions]]
puzzles = puzzles[model(puzzles).prob(puzzles.moves) > 0.5]
puzzles = puzzles[model(third := puzzles.push().push()).prob(third.moves) > 0.5]
if weak:
    is_forced = weak(reply := puzzles.push()).prob(reply.moves) > 0.7
    puzzles = puzzles[is_forced & (weak(puzzles).prob(puzzles.moves) < 0.05)]
twins = ml.corrupt(
    model, puzzles[: args.patch], protect="solution", keep_solution=True, judge=weak, tries=32
)
print(f"{len(puzzles):,} puzzles to probe, and {len(twins):,} corrupted ones to patch.")


def fall(hook: str, over: str) -> ml.Result:
    """How far the first move's log-odds fall when one part gets the corrupted run's activation."""
    found = ml.patch(model, twins.original, twins, hook, over, direction="noise")
    return found.change().map(np.negative, "fall in log-odds")


def by_square(hook: str) -> dict[str, ml.Result]:
    roles = {"corrupted": "altered", "1st target": "solution_1_to", "3rd target": "solution_3_to"}
    flags, effect = np.asarray(ml.label_concepts(twins, roles)), fall(hook, "square")
    groups = {name: effect.where(flags[..., column]) for column, name in enumerate(roles)}
    groups["largest other"] = others = effect.where(~flags.any(-1))
    largest = {name: x.map(lambda x: x.max("square"), effect.name) for name, x in groups.items()}
    return largest | {"mean other": others.averaged("square")}


def by_probe(hook: str) -> dict[str, ml.Result]:
    def accuracy(net: ml.ChessModel, anchor: str | None = "solution_1_to") -> ml.Result:
        target = "solution_3_to"
        return ml.train_probe(net, puzzles, target, hook, which_square=True, anchor=anchor).accuracy

    controls = {"no anchor": accuracy(model, None), "shuffled weights": accuracy(shuffled)}
    return {"3rd target from 1st": accuracy(model)} | controls


shuffled, random = copy.deepcopy(model), torch.Generator().manual_seed(0)
for x in shuffled.parameters():
    x.copy_(x.flatten()[torch.randperm(x.numel(), generator=random)].view(x.shape))
streams = [k for k, point in model.hook_dict.items() if "resid_post" in k and point.has_squares]
has_heads = model.cfg.n_layers > 0
figure, panels = plt.subplots(1, 2 + has_heads, figsize=(14, 4), layout="constrained")
for panel, measure in ((panels[0], by_square), (panels[-1], by_probe)):
    layers = {layer: ml.Result.stack("line", measure(hook)) for layer, hook in enumerate(streams)}
    print((table := ml.Result.stack("layer", layers).summary()).round(3).to_string())
    for name, line in table.reset_index().groupby("line", sort=False):
        panel.plot(line["layer"], line["mean"], "o-", label=name)
        panel.fill_between(line["layer"], line["low"], line["high"], alpha=0.2)
    panel.set(xlabel="layer", ylabel=layers[0].name, xticks=list(layers))
    panel.legend()
if has_heads:
    (heads := fall("z", "head")).plot(ax=panels[1])
    print(heads.top(3).round(3))
figure.savefig(args.out)
