"""Train a preliminary filter briefly, so that a second round of episodes shows the states that a filter leads to.

The pilot only selects which states are visited, so a change to the margin's or the critic's settings keeps it.
"""

import json
from dataclasses import replace

from latentcbf.config import Thresholds
from latentcbf.models.checkpoint import FilterCheckpoint
from latentcbf.models.critic import Critic, ValueNetwork
from latentcbf.models.safety_model import SafetyModel
from latentcbf.training.calibration import ValueStatistics
from latentcbf.training.dynamics import train_dynamics
from latentcbf.training.margin import train_margin
from latentcbf.training.outcomes import train_outcome_model
from latentcbf.training.reachability import train_reachability_critic
from latentcbf.training.threshold_search import list_candidates, rank_action_dimensions
from pipelines.engine.context import StageContext
from pipelines.stages.inputs import load_features, load_time_scale
from world_model.model import WorldModel, load_encoder

STEP_FRACTION = 0.4  # of each network's updates


def fit_pilot(context: StageContext) -> None:
    """Write `pilot/`: a filter with no monitors, and in `candidates.json` the settings to collect episodes under."""
    run, config, trainer = context.run, context.config, context.trainer
    data, time_scale = load_features(run, "train", includes_filtered=False).to(context.device), load_time_scale(run)
    margin_config = replace(config.margin, fit=config.margin.fit.scale_steps(STEP_FRACTION))
    outcomes_config = replace(config.outcomes, fit=config.outcomes.fit.scale_steps(STEP_FRACTION))
    critic_config = replace(config.critic, fit=config.critic.fit.scale_steps(STEP_FRACTION))

    model = WorldModel.from_encoder(load_encoder(run.get_directory("vision")), config.world_model.network)
    model.to(context.device)
    train_dynamics(model.dynamics, data, time_scale, config.world_model.fit.scale_steps(STEP_FRACTION), trainer)
    margin = train_margin(model.dynamics, data, time_scale, margin_config, trainer)
    outcomes = train_outcome_model(model.dynamics, data, time_scale, outcomes_config, trainer)
    critic = Critic(model.feature_size, critic_config.width, model.spec.action_size, critic_config.depth)
    train_reachability_critic(critic, model, margin, outcomes, data, time_scale, critic_config, trainer)

    safety_model = SafetyModel(model, margin, critic, ValueNetwork(1, 1))  # only look-ahead reads the nominal value
    dimensions = rank_action_dimensions(safety_model, data, time_scale, config.filter.locked)
    threshold_range = ValueStatistics(safety_model, data).compute_threshold_range()
    lead_time_steps = config.calibrate.lead_time_steps
    candidates = list_candidates(dimensions, threshold_range, time_scale, lead_time_steps, config.filter.decay)
    (context.output_directory / "candidates.json").write_text(json.dumps(candidates), "utf-8")
    filter_config = replace(config.filter, mode="cbf", decay=time_scale.decay, action_rate_penalty=0.0, delay=None)
    thresholds = Thresholds(0, config.calibrate.risk)
    FilterCheckpoint(safety_model, thresholds, filter_config, config.lookahead).save(context.output_directory)
