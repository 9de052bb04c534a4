"""Circuits: three ways to say how the parts of a network lead to a move.

`explain` and `trace` are about a *logit difference*, a move's logit less a rival's. Both first make
the network linear, so that an activation times its gradient is its exact share, and not an
estimate. Read the files that they share first:

- `logit_difference.py`: the number that is explained, as a metric.
- `linear.py`: how each nonlinear operation is made linear.
- `passes.py`: recording a forward pass, and replaying it as a linear one.
- `dictionaries.py`: SAEs and transcoders in such a pass.
- `network.py`: what circuits need to know of a model.

`explain` and `explain_rating` split the *change* between two runs among heads, squares or features:

- `difference.py`: the public calls, and the choice of a split.
- `comparison.py`: the two batches, and running a split over their chunks.
- `shares.py` and `attention_shares.py`: the shares in one chunk.
- `interventions.py`: the real effects, against which shares are checked.
- `split.py`: the result, and the layout of its cells.

`trace` builds the attribution graph of *one* run:

- `tracing.py`: the public call, and the search for the most influential features.
- `places.py` and `nodes.py`: what a node is, and how nodes are numbered.
- `frozen.py` and `edges.py`: the frozen network, and the edges' weights in it.
- `influence.py`: pruning and scores.
- `tables.py` and `graph.py`: the result, and its file.
- `faithfulness.py`: the test of a graph in the real model.

`find_circuit` estimates what each edge between heads and MLPs carries of the change between two
runs, and tests circuits of such edges by patching:

- `finding.py`: the public call. Its result is in `graph.py`.
- `wiring.py`: a model's nodes and edges.
- `edge_runs.py`: scoring and patching the edges in one chunk of positions.
- `frozen_products.py`: a fast path for its gradients.
- `edge_study.py`: the means over all chunks, and the curve of faithfulness.
"""
