"""The interface that the filter step and the training stages require of an encoder."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from world_model.encoder.dino import Dino
from world_model.serialization import SerializableModule
from world_model.spec import RobotSpec

PATCHES_KEY = "/patches"  # the key of an observation's cached backbone patches (B, cameras, C, h, w)


class Encoder(SerializableModule, ABC):
    """Encodes in two parts: each observation to frame features, and those with their change to state features.

    The state features (B, `size`) end with the standardised proprioception. The change is that of the first
    `history_size` frame features in one step, and is zero at the start of an episode.
    """

    spec: RobotSpec
    backbone: Dino | None
    size: int
    history_size: int

    @abstractmethod
    def resize_frames(self, observation: Mapping[str, Tensor]) -> list[Tensor]:
        """Return each camera's frames (B, H, W, C) as floats (B, C, h, w), in the camera's units."""

    @abstractmethod
    def encode_frames(self, frames: list[Tensor], proprio: Tensor, patches: Tensor | None = None) -> Tensor:
        """Return the frame features of resized `frames`. Cached `patches` replace the backbone's forward pass."""

    @abstractmethod
    def encode_state(self, frame_features: Tensor, change: Tensor) -> Tensor:
        """Return the state features (B, `size`)."""

    @abstractmethod
    def standardize_proprio(self, proprio: Tensor) -> Tensor:
        """Return (B, 1 + P): a zero column, so that the result is never empty, then `proprio` over its deviation."""

    @abstractmethod
    def get_mean_frames(self) -> list[Tensor]:
        """Return each camera's mean training frame (h, w, C), in the camera's units."""

    @abstractmethod
    def decode(self, features: Tensor) -> dict[str, Tensor]:
        """Return small frames (B, h, w, C) for state `features`, as uint8 for RGB cameras. Reports display them."""

    def forward(self, observation: Mapping[str, Tensor]) -> Tensor:
        """Return the state features of a batch of observations, each as the first of an episode."""
        frame_features = self._encode_observation(observation)
        return self.encode_state(frame_features, torch.zeros_like(frame_features[:, : self.history_size]))

    def encode_episode(self, chunks: Iterable[Mapping[str, Tensor]]) -> Tensor:
        """Return the state features (T, `size`) of one episode, given as consecutive chunks of observations."""
        frame_features = torch.cat([*map(self._encode_observation, chunks)])
        history = frame_features[:, : self.history_size]
        return self.encode_state(frame_features, history.diff(dim=0, prepend=history[:1]))

    def _encode_observation(self, observation: Mapping[str, Tensor]) -> Tensor:
        return self.encode_frames(self.resize_frames(observation), observation["proprio"], observation.get(PATCHES_KEY))

    def _compute_patches(self, frames: list[Tensor], cached_patches: Tensor | None) -> list[Tensor]:
        assert self.backbone
        if cached_patches is not None:
            return [*cached_patches.float().unbind(1)]
        return [*self.backbone(torch.cat(frames)).split(len(frames[0]))]
