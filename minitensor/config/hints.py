"""What to tell someone who names a setting as Stable-Baselines3 or CleanRL does."""

from __future__ import annotations

from collections.abc import Collection

from minitensor.checks import unknown

_LEAST_SIMILARITY = 0.8  # below this, the nearest name is more often another setting than a misspelling

_LEARNING_RATES = {"actor_lr": "", "critic_lr": "", "lr": ""}

# From other libraries' names to ours, each with a remark where the value is not the same.
_EQUIVALENTS: dict[str, dict[str, str]] = {
    "learning_rate lr": _LEARNING_RATES,
    "policy_lr pi_lr": {"actor_lr": ""},
    "q_lr vf_lr": {"critic_lr": "", "lr": ""},
    "n_steps num_steps": {"rollout": "counted over all the copies", "n_step": "steps in a target"},
    "learning_starts start_steps warmup_steps": {"random_steps": ""},
    "gradient_steps utd_ratio replay_ratio": {"updates_per_step": "gradient_steps / train_freq"},
    "train_freq train_frequency": {"update_every": ""},
    "total_timesteps n_timesteps timesteps": {"steps": ""},
    "n_envs num_envs": {"envs": ""},
    "n_workers num_workers": {"workers": ""},
    "n_epochs update_epochs": {"epochs": ""},
    "num_minibatches minibatch_size": {"batch_size": "the steps in one minibatch"},
    "replay_size memory_size capacity": {"buffer_size": ""},
    "tau": {"polyak": "1 - tau"},
    "target_update_interval target_network_frequency": {"target_every": "counted in updates"},
    "policy_delay policy_frequency": {"actor_every": ""},
    "target_policy_noise policy_noise": {"target_noise": ""},
    "noise_clip": {"target_noise_clip": ""},
    "action_noise exploration_noise noise_std": {"noise": ""},
    "ent_coef entropy_coef": {"entropy_bonus": "", "temperature": ""},
    "alpha": {"temperature": ""},
    "autotune": {"temperature_lr": "0 turns tuning off"},
    "vf_coef": {"critic_lr": "the critic has an optimiser of its own"},
    "lstm_hidden_size": {"recurrent_size": ""},
    "info_keywords": {"log_info": ""},
    "reward_threshold": {"stop_at_return": ""},
    "top_quantiles_to_drop_per_net": {"dropped_quantiles": ""},
    "n_critics": {"critics": ""},
    "use_sde sde_sample_freq": {"noise_steps": "noise that is correlated in time"},
    "features_dim": {"encoder_hidden": ""},
    "n_stack stack_size": {"frame_stack": ""},
    "clip_coef clip_ratio": {"clip_range": ""},
    "target_kl": {"max_kl": ""},
    "cg_max_steps": {"cg_steps": ""},
    "cg_damping": {"damping": ""},
    "normalize_advantage norm_adv": {"normalize_advantages": ""},
    "normalize norm_obs": {"normalize_inputs": ""},
    "log_std_init": {"initial_std": "exp(log_std_init)"},
    "anneal_lr lr_schedule": {"decay_steps": "the steps over which the rates fall"},
    "exploration_fraction": {"exploration_steps": "exploration_fraction * steps"},
    "exploration_final_eps end_e epsilon": {"random_actions": ""},
    "n_quantiles n_atoms": {"quantiles": ""},
    "goal_selection_strategy": {"her": ""},
    "n_sampled_goal": {"her_fraction": "n / (n + 1)"},
    "policy_kwargs": {"hidden": "", "activation": ""},
    "net_arch hidden_sizes hidden_size": {"hidden": ""},
    "activation_fn": {"activation": ""},
    "discount": {"gamma": ""},
    "device cuda": {"backend": ""},
    "eval_freq": {"eval_every": ""},
    "n_eval_episodes": {"eval_episodes": ""},
    "save_freq": {"checkpoint_every": ""},
    "log_interval": {"log_every": "counted in steps"},
    "tensorboard_log": {"tensorboard": "true or false"},
}
_ENV_ARGUMENTS = ("env_kwargs", "env_args", "env_config")


def equivalent_of(name: str, known: Collection[str]) -> str:
    """A sentence that names our settings, among the `known` ones, for another library's. It may be empty."""
    name = name.lower().replace("-", "_").partition(".")[0]
    if name in _ENV_ARGUMENTS:
        return " The environment's arguments go in env_kwargs, in env.KEY=VALUE, or under [env] in a file."
    for theirs, ours in _EQUIVALENTS.items():
        if name not in theirs.split():
            continue
        options = [
            f"{setting!r} ({remark})" if remark else repr(setting)
            for setting, remark in ours.items()
            if setting in known
        ]
        if options:
            return f" Did you mean {' or '.join(options)}?"
    return ""


def unknown_setting(name: str, known: Collection[str]) -> ValueError:
    if hint := equivalent_of(name, known):
        return ValueError(f"unknown setting {name!r}.{hint}")
    return unknown("setting", name, known, _LEAST_SIMILARITY)
