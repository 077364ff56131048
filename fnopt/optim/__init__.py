"""What an optimizer is, and what its step means. The formulas are in `rules`, and `engine` runs the step.

Start with `stage`, the protocol of every rule and stage, and then follow one step:

    combinators, nodes   build a tree of stages, which `optimizer.Optimizer` wraps
    plan, roles          list the stages that each leaf (array) of the parameters meets
    state, initial       lay out the state, and create it
    gradients            chooses whether a leaf is stepped whole or by rows
    step, leaf           step all the leaves, and one leaf
    programs             compiles them for the methods of `Optimizer`
    train                joins the loss, its gradient and the step in `train_step`

The other modules each add one feature, such as `ledger` for `exact` and `accumulator` for `accumulate`.
"""
