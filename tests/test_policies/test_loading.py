import json

import numpy as np
import pytest

from policies import DiffusionPolicy, load_policy

POLICY_SOURCES = {
    "a function": "def act(observation): return observation + 1",
    "a lambda": "policy = lambda observation: observation + 1",
    "a class": "class Policy:\n def reset(self): pass\n def act(self, observation): return observation + 1",
    "a factory": "def make_policy(): return lambda observation: observation + 1",
    "a module": "def reset():\n global n; n = 1\ndef act(observation): return observation + n",
}


@pytest.mark.parametrize("source_kind", POLICY_SOURCES)
def test_load_policy_from_python_file(tmp_path, source_kind):
    (tmp_path / "user_policy.py").write_text(POLICY_SOURCES[source_kind])
    policy = load_policy(tmp_path / "user_policy.py")
    policy.reset()
    assert policy.act(1) == 2


def test_load_policy_from_attribute_callable_and_directory(tmp_path, monkeypatch):
    (tmp_path / "lab_policies.py").write_text("def twice(observation): return 2 * observation")
    monkeypatch.syspath_prepend(tmp_path)
    for source in (f"{tmp_path / 'lab_policies.py'}:twice", "lab_policies:twice", lambda observation: 2 * observation):
        assert load_policy(source).act(np.ones(1)) == 2
    assert isinstance(load_policy("pretrained:dubins"), DiffusionPolicy)
    for source, message in (
        ("lab_policies:thrice", "must define thrice"),
        (tmp_path / "missing", "must be an existing directory"),
    ):
        with pytest.raises(ValueError, match=message):
            load_policy(source)


def test_lerobot_checkpoint_requires_registered_processors(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"type": "diffusion"}))
    with pytest.raises(ValueError, match="migrate_policy_normalization"):
        load_policy(tmp_path)
    (tmp_path / "policy_preprocessor.json").write_text(json.dumps({"steps": [{"class": "lab.Step"}]}))
    with pytest.raises(ValueError, match="runs no code"):
        load_policy(tmp_path)
