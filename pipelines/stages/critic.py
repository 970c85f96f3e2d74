"""Train the outcome model, the avoid value with its fallback policy, the nominal values and the time to goal."""

from dataclasses import replace

from latentcbf.models.context import ContextModel
from latentcbf.models.critic import Critic, ValueNetwork
from latentcbf.models.margin import Margin
from latentcbf.models.steering import SteeringModel
from latentcbf.models.time_to_goal import TimeToGoal
from latentcbf.training.config import CriticTrainingConfig
from latentcbf.training.context import assume_gains, create_context_model
from latentcbf.training.feature_dataset import FeatureDataset
from latentcbf.training.nominal_actions import NominalChunks
from latentcbf.training.nominal_value import train_nominal_value
from latentcbf.training.ood import OodBound
from latentcbf.training.outcomes import OutcomeModel, train_outcome_model
from latentcbf.training.reachability import train_reachability_critic
from latentcbf.training.steering import has_both_outcomes, train_steering_model
from latentcbf.training.time_to_goal import train_time_to_goal
from pipelines.engine.context import StageContext
from pipelines.stages.inputs import load_features, load_own_features, load_time_scale, load_training_inputs
from world_model.model import WorldModel

CONTEXT_STEP_FRACTION = 0.5  # of the critic's updates


def fit_outcome_model(context: StageContext) -> None:
    """Write `outcomes/`."""
    model, data = load_training_inputs(context)
    time_scale = load_time_scale(context.run)
    outcomes = train_outcome_model(model.dynamics, data, time_scale, context.config.outcomes, context.trainer)
    outcomes.save(context.output_directory, model)


def fit_critic(context: StageContext) -> None:
    """Write `critic/`. It reads only the state features, because it would exploit the actions in the hidden state."""
    config, (model, data) = context.config.critic, load_training_inputs(context)
    critic = context.initialize_network(
        lambda: Critic(
            model.feature_size, config.width, model.spec.action_size, config.depth, bool(config.action_input)
        )
    )
    train_and_save_critic(critic, model, data, config, context)


def fit_context_model(context: StageContext) -> None:
    """Write `context/`: the critic, trained further under random losses of control authority."""
    run, config, (model, data) = context.run, context.config.critic, load_training_inputs(context)

    def create_network() -> ContextModel:
        critic, held_out = Critic.load(run.get_directory("critic"), model), load_features(run, "held_out")
        return create_context_model(critic, model, held_out.to(context.device), load_time_scale(run))

    context_model = context.initialize_network(create_network)
    if run.initial_checkpoint:
        assume_gains(context_model, model.dynamics, load_own_features(run, "train").to(context.device))
    fit = replace(config.fit.scale_steps(CONTEXT_STEP_FRACTION), learning_rate=config.fit.learning_rate / 2)
    train_and_save_critic(context_model, model, data, replace(config, fit=fit), context)


def train_and_save_critic(
    critic: Critic, model: WorldModel, data: FeatureDataset, config: CriticTrainingConfig, context: StageContext
) -> None:
    """Train `critic` on `data`, and write it to the stage's output directory."""
    run, device = context.run, context.device
    margin = Margin.load(run.get_directory("margin"), model).to(device)
    outcomes = OutcomeModel.load(run.get_directory("outcomes"), model).to(device)
    ood_bound = (
        OodBound.load(run.get_directory("familiarity"), model).to(device) if "familiarity" in run.stages else None
    )
    time_scale, chunks = load_time_scale(run), load_nominal_chunks(context)
    train_reachability_critic(
        critic, model, margin, outcomes, data, time_scale, config, context.trainer, chunks, ood_bound
    )
    critic.save(context.output_directory, model, margin)


def fit_nominal_value(context: StageContext) -> None:
    """Write `nominal_value/`."""
    run, config, (model, data) = context.run, context.config.nominal_value, load_training_inputs(context)
    margin = Margin.load(run.get_directory("margin"), model).to(context.device)
    value = context.initialize_network(lambda: ValueNetwork(model.latent_size, config.width))
    time_scale, chunks = load_time_scale(run), load_nominal_chunks(context)
    train_nominal_value(value, model.dynamics, margin, data, chunks, time_scale, config, context.trainer)
    value.save(context.output_directory, model, margin)


def fit_steering_model(context: StageContext) -> None:
    """Write `steering/`. It stays empty unless the policy both fails and succeeds, and the filter then does not steer.

    `adapt` keeps its filter's model, because its episodes do not show how the unfiltered policy ends.
    """
    run, config = context.run, context.config.steering
    model, data = load_training_inputs(context, includes_filtered=False)
    if run.initial_checkpoint:
        if steering := run.initial_checkpoint.safety_model.steering:
            steering.save(context.output_directory, model)
    elif has_both_outcomes(data):
        steering = SteeringModel(model.feature_size, model.spec.action_size, config.width)
        train_steering_model(steering, data, model.action_normalizer.binary, config.fit, context.trainer)
        steering.save(context.output_directory, model)


def fit_time_to_goal(context: StageContext) -> None:
    """Write `progress/`. It stays empty if no episode of the policy succeeds, and the filter then has no `clf_cbf`."""
    config, (model, data) = context.config.time_to_goal, load_training_inputs(context)
    if (data.nominal & data.success).any():
        network = context.initialize_network(lambda: TimeToGoal(model.feature_size, config.width))
        train_time_to_goal(network, data, config.fit, context.trainer)
        network.save(context.output_directory, model)


def load_nominal_chunks(context: StageContext) -> NominalChunks | None:
    """Return the policy's chunks, or None if the run's episodes show the policy itself."""
    path = context.run.get_directory("plans") / "plans.safetensors"
    return NominalChunks.load(path, context.device) if "plans" in context.run.stages else None
