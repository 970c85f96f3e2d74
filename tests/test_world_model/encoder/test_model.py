import pytest
import torch

from world_model.dynamics.config import DynamicsConfig
from world_model.encoder.model import DECODER_SIZE, EncoderConfig, ObservationEncoder, compute_input_size
from world_model.model import WorldModel, load_encoder
from world_model.spec import RobotSpec

CONFIG = EncoderConfig(image_size=16, channels=4, keypoints=3, grid_features=2, features=5, latent=6, width=8)


def make_encoder(cameras, proprio_size=2, **settings):
    return ObservationEncoder(CONFIG, RobotSpec(cameras, proprio_size, [-1.0], [1.0], [], **settings)).eval()


def make_observations(spec, count=6):
    return {
        key: torch.from_numpy((255 * torch.rand(count, *shape)).numpy().astype(spec.dtypes[key]))
        for key, shape in spec.shapes.items()
    }


@pytest.mark.parametrize(
    ("size", "expected"),
    [((64, 64), (16, 16)), ((48, 64), (16, 21)), ((64, 48), (21, 16)), ((9, 12), (9, 12)), ((1, 1), (4, 4))],
)
def test_frames_are_downscaled_with_their_aspect_ratio(size, expected):
    assert compute_input_size(*size, image_size=16) == expected


def test_an_elongated_frame_keeps_its_aspect_ratio_and_a_bounded_pixel_count():
    height, width = compute_input_size(100, 800, image_size=32)
    assert width / height == pytest.approx(8, rel=0.1) and height * width <= 4 * 32**2


@pytest.mark.parametrize("proprio_size", [0, 2])
@pytest.mark.parametrize(
    ("cameras", "one_channel_cameras"),
    [
        ({"left": [24, 40], "top": [16, 16], "hand": [9, 9]}, []),
        ({"wide": [3, 150], "tall": [101, 7]}, []),
        ({"depth": [20, 30]}, ["depth"]),
        ({"depth": [20, 30], "top": [17, 13]}, ["depth"]),
    ],
)
def test_any_cameras_are_encoded_decoded_and_stored(tmp_path, cameras, one_channel_cameras, proprio_size):
    encoder = make_encoder(cameras, proprio_size, one_channel_cameras=one_channel_cameras)
    model = WorldModel.from_encoder(encoder, DynamicsConfig(4, 8, 2, None, 0))
    observations = make_observations(model.spec)
    model.save(tmp_path)
    features = encoder(observations)
    assert features.shape == (6, CONFIG.latent + proprio_size) and features.isfinite().all()
    assert torch.allclose(WorldModel.load(tmp_path).encoder(observations), features, atol=1e-5)
    frames = model.decode(model.dynamics.create_initial_latent(features))
    for name in cameras:
        assert frames[name].shape == (6, DECODER_SIZE, DECODER_SIZE, 1 if name in one_channel_cameras else 3)
        assert frames[name].dtype == observations[name].dtype
        assert not torch.allclose(encoder(observations | {name: observations[name].flip(0)}), features)


def test_episode_features_use_the_previous_frame_across_chunks():
    encoder = make_encoder({"top": [16, 16]})
    observations = make_observations(encoder.spec)
    chunks = [{key: x[part] for key, x in observations.items()} for part in (slice(2), slice(2, None))]
    features = encoder.encode_episode([observations])
    assert torch.allclose(encoder.encode_episode(chunks), features, atol=1e-4)
    assert torch.isclose(features, encoder(observations), atol=1e-4).all(dim=1).tolist() == [True] + [False] * 5


@pytest.mark.parametrize("proprio_size", [0, 2])
def test_the_projection_keeps_what_proprioception_does_not_explain_and_is_stored(tmp_path, proprio_size):
    encoder, variables = make_encoder({"top": [16, 16]}, proprio_size), torch.randn(2000, 3 + proprio_size)
    learned = variables @ torch.linalg.qr(torch.randn(CONFIG.latent, 3 + proprio_size)).Q.T + 0.2
    latents = torch.cat([learned, variables[:, 3:]], dim=1)
    encoder.fit_projection(latents)
    features = encoder.project_latent(latents)
    assert encoder.size == features.shape[1] == 3 + proprio_size
    assert torch.allclose(features.T.corrcoef(), torch.eye(encoder.size), atol=0.06)

    encoder.save(tmp_path)
    loaded, observations = load_encoder(tmp_path), make_observations(encoder.spec)
    assert loaded.size == encoder.size and torch.allclose(loaded(observations), encoder(observations), atol=1e-5)
    assert loaded.decode(features)["top"].equal(encoder.decode(features)["top"])
