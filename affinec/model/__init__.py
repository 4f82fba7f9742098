"""What a model is: its config, its tensors and their names, its ties and its wrappers.

Conversions, loads and live transfers all ask `identify(config, tensors, origin)`, and get a `Model`. Its layouts then
meet under one set of names, the *published* ones: those of the model's files on the Hub.

Names that are a framework's own, such as Megatron's and torchtitan's, do not get here: a preset in `layouts/presets/`
has already laid those buffers out over the published tensors. This package is for the names of transformers' models.
A preset never renames a stored tensor. It asks `transformers/lookup.py` what a config's model has, and in which order.

How a tensor gets its name. A trainer has compiled a Qwen3-MoE of 2 experts, and saved this:

    _orig_mod.model.layers.0.mlp.experts.gate_up_proj   [2, 12, 16]

1. The config says which published tensors there are. Its `model_type` has a family, a file in `layouts/presets/`, which
   declares `model.layers.0.mlp.experts.0.gate_proj.weight` [6, 16] and the rest. With no family, transformers says.
2. A *naming* is one way from the stored names to published ones. The family has one (`by_names.py`). It takes out
   `_orig_mod.` (`wrappers.py`), adds a `model.` that is lacking, and cuts stacks of experts apart:

       elements   0 to  95 are model.layers.0.mlp.experts.0.gate_proj.weight
       elements  96 to 191 are model.layers.0.mlp.experts.0.up_proj.weight, and so on

   That is a `TensorMap` (`tensor_map.py`), and it becomes `model.to_published`.
3. If this gives just the declared tensors, the model is identified. If not, transformers is asked, which takes seconds.
   It has three namings (`transformers/namings.py`): the names are published already; they are those *in memory*, and
   `save_pretrained` says what they become; or they are older ones, and `from_pretrained` says.
4. A naming is ruled out by another that accounts for all the same tensors, and for more. If two remain that make
   different things of one tensor, `identify` refuses and names both. Nothing is chosen by counting. Only a model's own
   files (`Origin.FILES`) need no choice: they mean what `from_pretrained` takes them for.
5. `model.mismatch` has what is still missing, misshapen or surplus. The caller says whether that is an error.

| file | job |
| --- | --- |
| `identify.py` | steps 1 to 4 |
| `description.py`, `mismatch.py` | `Model`, the answer; step 5, and whether other weights are a version of the model |
| `by_names.py`, `tensor_map.py` | the family's naming, and what any naming is |
| `wrappers.py` | `without_wrappers` for a stored name; `own_names` for a live state dict, which may have peft's parts |
| `config.py`, `config_differences.py` | what a config says with no help; where two make different models |
| `pairing.py` | which tensors of two sides are the same |
| `transformers/` | every call into transformers, and the child process that conversions make them in |
"""
