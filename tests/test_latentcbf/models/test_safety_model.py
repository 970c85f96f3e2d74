"""Q over several steps, on known dynamics."""

import torch


def test_q_is_the_lowest_margin_while_an_action_is_held_or_the_value_after_it(
    make_known_model, make_known_safety_model
):
    """z′ = z + a. The margin is negative near z = 2, and the value is at most 6 − z."""
    safety_model = make_known_safety_model(make_known_model(torch.add), lambda z: (z[..., 0] - 2).abs() - 0.25)
    safety_model.critic.value = lambda z, margin: torch.minimum(margin, 6 - z[..., 0])
    z, actions = torch.tensor([[0.0], [4]]), torch.tensor([[1.0], [0.25], [-1]]).expand(2, -1, -1)
    assert safety_model.compute_q(z, actions).tolist() == [[0.75, 1.5, 2.75], [1, 1.75, 0.75]]
    assert safety_model.compute_q(z, actions, hold_steps=4).tolist() == [[-0.25, 0.75, 2.75], [-2, 1, -0.25]]
